"""What a device's graph does, on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def refuse_long_sort(operator, args):
    """A sort of the vocabulary, even a tiny model's, is among the slowest things a device does."""
    if operator.overloadpacket in (torch.ops.aten.sort, torch.ops.aten.argsort):
        assert not (args[0].is_floating_point() and args[0].shape[-1] > 300), "a long sort"


class Tape(TorchDispatchMode):
    """Records operators with their very buffers and scalars. As in a real capture, nothing is
    computed until `replay`, and the host cannot read a value."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        refuse_long_sort(operator, args)
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        if operator is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on values
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits:
            raise RuntimeError(f"{operator} waits for the device, which a capture does not allow")
        if operator.is_view or operator is torch.ops.aten._unsafe_view.default:
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            self.calls.append((operator, args, kwargs, []))
            return kwargs.get("out", args[0])
        # Only the results' shapes are wanted, and an index that was never computed must be valid.
        zeroed = tree_map_only(torch.Tensor, torch.zeros_like, (args, kwargs))
        result = operator(*zeroed[0], **zeroed[1])
        for tensor in tree_leaves(result):
            tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
        self.calls.append((operator, args, kwargs, tree_leaves(result)))
        return result

    def replay(self):
        for operator, args, kwargs, results in self.calls:
            for old, new in zip(results, tree_leaves(operator(*args, **kwargs)), strict=False):
                old.copy_(new)
