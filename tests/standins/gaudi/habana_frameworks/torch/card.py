"""Not the vendor's: the card that the stand-in pretends to have."""

import os
from collections import Counter

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from standins.graphs import refuse_long_sort

# As in the bridge, the mode is fixed on import.
IS_LAZY = os.environ.get("PT_HPU_LAZY_MODE", "0") == "1"
BYTES = 1 << 28
calls = Counter()
recipes = set()
queued = []  # lazy operators since the last mark_step
in_flight = []  # copies to the host that no event follows yet
NO_INT64 = ("gather", "index_select", "scatter", "scatter_", "index_copy_", "cumsum")
aten = torch.ops.aten
IN_PLACE = (aten.index_copy.default, aten.add.Tensor)
written_in_place, copied = [], []  # the shapes of the inputs that compiled graphs change


def flush():
    if queued:
        recipes.add(tuple(queued))
        queued.clear()


class Watched(TorchDispatchMode):
    """Compiles a recipe for each new run of operators and shapes, and is slow to reach the host."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        refuse_long_sort(operator, args)
        result = operator(*args, **kwargs)
        assert not (name in NO_INT64 and result.dtype == torch.int64), f"{name} of int64 data"
        if name == "_to_copy" and kwargs.get("non_blocking"):
            in_flight.append((result, result.clone()))
            result.fill_(1)
        elif not operator.is_view and not (name == "copy_" and args[2:] == (True,)):
            queued.append((name, *(x.shape for x in tree_leaves(args) if torch.is_tensor(x))))
            if not IS_LAZY:
                flush()
        return result


def hpu_backend(graph, inputs):
    assert not IS_LAZY, "lazy mode has no torch.compile"
    assert not any(isinstance(value, torch.SymInt) for value in inputs), "a dynamic shape"
    recipes.add(graph)
    compiler = aot_autograd(fw_compiler=note_copies, keep_inference_input_mutations=True)
    return compiler(graph, inputs)


def note_copies(graph, inputs):
    """Tracing turns a write to an input into a new tensor, which is copied back whole at the end.

    The bridge undoes that only for `index_copy` and `add` on the input itself, not on a view of
    it, and only if nothing reads the old values afterwards.
    """
    for copy in graph.graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, write = copy.args[:2]
        is_in_place = write.target in IN_PLACE and write.args[0] is target
        is_in_place &= all(user <= write or user is copy for user in _users_and_views(target))
        (written_in_place if is_in_place else copied).append(tuple(target.meta["val"].shape))
    return make_boxed_func(graph.forward)


def _users_and_views(node):
    for user in node.users:
        yield user
        if getattr(user.target, "is_view", False):
            yield from _users_and_views(user)


torch._dynamo.backends.registry._COMPILER_FNS.pop("hpu_backend", None)
torch._dynamo.register_backend(hpu_backend)
