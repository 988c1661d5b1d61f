"""A dry pass of a loader: it checks every name and shape, and lists what is to be placed."""

from collections import Counter
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.checkpoint import Checkpoint
from nereid.model.placer import Placer, Read, are_equal
from nereid.model.policy import Choice, Policy, is_experts
from nereid.model.shard import Shard
from nereid.model.sources import Source
from nereid.ops.interface import ROW_UNIT, Matrix, Ops
from nereid.ops.quantized import Format


@dataclass(frozen=True)
class Item:
    modules: tuple[str, ...]
    stack: list[Source]
    bias: Read | None
    choice: Choice

    @property
    def values(self) -> int:
        return len(self.stack) * self.stack[0].outputs * self.stack[0].inputs


class Inventory(Placer):
    def __init__(self, checkpoint: Checkpoint, ops: Ops, policy: Policy, shard: Shard) -> None:
        super().__init__(ops)
        self._policy, self._constant_bytes = policy, 0
        self.matrices: dict[str, Item] = {}  # with both of a tied pair
        self.constants: dict[str, tuple[Read, bool]] = {}
        self._ties: dict[str, Source] = {}
        self._experts: dict[str, Item] = {}
        checkpoint.build(checkpoint.spec, copy(checkpoint.weights), self, shard)

    def matrix(
        self, modules: tuple[str, ...], stack: list[Source], bias: Read | None = None
    ) -> Matrix:
        name, item = modules[0], Item(modules, stack, bias, self._policy.choose(modules, stack))
        assert name not in self.matrices
        self.matrices[name] = item
        if is_experts(name) and stack[1:]:
            first = self._experts.setdefault(name.rpartition(".")[0], item)
            self._policy.check_together((first.modules[0], name), first.choice, item.choice)
        return Matrix(torch.empty(0), None, stack[0].outputs, stack[0].inputs, count=len(stack))

    def constant(self, name: str, read: Read, exact: bool = False) -> Tensor:
        assert name not in self.constants
        self.constants[name], values = (read, exact), read()
        # Reading every matrix twice would take too long, and a diverged run spoils these too.
        if values.isnan().any():
            raise StartupError(f"{name} holds NaN")
        self._constant_bytes += values.numel() * self.ops.constant(torch.zeros(1), exact).itemsize
        return values.to("meta")

    def can_share(self, module: str, own: Source | None, other: Source) -> bool:
        """That depends on what is chosen for both, so `is_twin` says afterwards."""
        self._ties[module] = other
        return False

    def is_twin(self, name: str) -> bool:
        """Whether it is tied to another matrix, and equal to that in every way."""
        if (other := self._ties.get(name)) is None:
            return False
        own = self.matrices[name]
        first = next(item for item in self.matrices.values() if item.stack[0] is other)
        is_absent = own.stack[0] is other
        return own.choice == first.choice and (is_absent or are_equal(own.stack[0], other))

    @cached_property
    def twins(self) -> set[str]:
        return set(filter(self.is_twin, self.matrices))

    def sizes(self) -> Counter[Ops]:
        """Bytes on each device."""

        @cache
        def unit(ops: Ops, inputs: int, format: Format | None) -> int:
            return sum(
                each.nbytes for each in buffers(ops.blank(ROW_UNIT, inputs, format, 1, None))
            )

        sizes: Counter[Ops] = Counter()
        for name, item in self.matrices.items():
            first = item.stack[0]
            for ops in [] if name in self.twins else item.choice.places:
                units = len(item.stack) * -(-first.outputs // ROW_UNIT)
                sizes[ops] += units * unit(ops, first.inputs, item.choice.format)
                sizes[ops] += 4 * first.outputs if item.bias else 0
        sizes[self.ops] += self._constant_bytes
        return sizes


def buffers(matrix: Matrix) -> list[Tensor]:
    """All that `Ops.fill` writes."""
    return [v for name, v in vars(matrix).items() if isinstance(v, Tensor) and name != "bias"]
