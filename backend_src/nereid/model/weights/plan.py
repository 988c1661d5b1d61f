"""The second step of loading: checks every name and shape, and sizes the model, reading no matrix.

A model is built twice, by the same code: against a `LoadPlan`, and then against `WeightBuffers`.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.lora.projection import Projections
from nereid.model.weights.policy import Placement, PlacementPolicy, is_experts
from nereid.model.weights.source import MatrixSource
from nereid.ops.interface import ROW_UNIT, Matrix, Ops
from nereid.ops.quantized import Format

Read = Callable[[], Tensor]


class Placer:
    """Decides where a model's tensors go. This base places none, so building only checks shapes."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops  # the ops that the model is to run on

    def matrix(
        self,
        modules: tuple[str, ...],
        stack: list[MatrixSource],
        bias: Read | None = None,
        key: str = "",
    ) -> Matrix:
        """`modules` are the checkpoint's names for the matrix's parts, which `--rules` match.

        `key` identifies it in any checkpoint of the model. It defaults to the first module.
        """
        return Matrix(torch.empty(0), None, stack[0].outputs, stack[0].inputs, count=len(stack))

    def constant(self, name: str, read: Read, exact: bool = False) -> Tensor:
        """A small tensor, such as a norm's gain. If `exact`, it is kept in float32."""
        return read().to("meta")

    def with_lora_slots(self, matrix: Matrix, parts: Projections) -> Matrix:
        """The matrix of these projections, with room for their adapters if the model has any."""
        return matrix

    def can_share(self, module: str, own: MatrixSource | None, other: MatrixSource) -> bool:
        """Whether a module that the config ties to another needs no matrix of its own."""
        return own is None or own.equals(other)

    def can_stack(self, one: str, other: str) -> bool:
        """Whether the rules let two modules be parts of one matrix."""
        return True


@dataclass(frozen=True)
class PlannedMatrix:
    modules: tuple[str, ...]
    stack: list[MatrixSource]  # one for each expert or head
    bias: Read | None
    placement: Placement

    @property
    def values(self) -> int:
        return len(self.stack) * self.stack[0].outputs * self.stack[0].inputs


class LoadPlan(Placer):
    """Every matrix and constant of a model, with each matrix's format and devices."""

    def __init__(self, ops: Ops, policy: PlacementPolicy) -> None:
        super().__init__(ops)
        self.policy, self._constant_bytes = policy, 0
        self.matrices: dict[str, PlannedMatrix] = {}  # by key, with both of a tied pair
        self.constants: dict[str, tuple[Read, bool]] = {}
        self.projections: list[Projections] = []  # of each matrix that an adapter could change
        self._ties: dict[str, MatrixSource] = {}
        self._experts: dict[str, PlannedMatrix] = {}

    def matrix(
        self,
        modules: tuple[str, ...],
        stack: list[MatrixSource],
        bias: Read | None = None,
        key: str = "",
    ) -> Matrix:
        stack = MatrixSource.alike(stack)
        name, placement = modules[0], self.policy.choose(modules, stack)
        assert (key or name) not in self.matrices
        item = self.matrices[key or name] = PlannedMatrix(modules, stack, bias, placement)
        if is_experts(name) and stack[1:]:
            first = self._experts.setdefault(name.partition(".experts.")[0], item)
            self.policy.check_together((first.modules[0], name), first.placement, placement)
        return super().matrix(modules, stack)

    def constant(self, name: str, read: Read, exact: bool = False) -> Tensor:
        assert name not in self.constants
        self.constants[name], values = (read, exact), read()
        # Reading every matrix twice would take too long, and a diverged run spoils these too.
        if values.isnan().any():
            raise StartupError(f"{name} holds NaN")
        self._constant_bytes += values.numel() * _constant_itemsize(self.ops, exact)
        return values.to("meta")

    def with_lora_slots(self, matrix: Matrix, parts: Projections) -> Matrix:
        self.projections.append(parts)
        return matrix

    def can_share(self, module: str, own: MatrixSource | None, other: MatrixSource) -> bool:
        """Sharing also needs equal placements, which `is_shared` checks once both are known."""
        self._ties[module] = other
        return False

    def can_stack(self, one: str, other: str) -> bool:
        return self.policy.treats_alike(one, other)

    def is_shared(self, name: str) -> bool:
        """Whether a matrix is tied to another, and has the same values and placement."""
        if (other := self._ties.get(name)) is None:
            return False
        own = self.matrices[name]
        first = next(item for item in self.matrices.values() if item.stack[0] is other)
        is_absent = own.stack[0] is other
        return own.placement == first.placement and (is_absent or own.stack[0].equals(other))

    @cached_property
    def shared(self) -> set[str]:
        return set(filter(self.is_shared, self.matrices))

    def sizes(self) -> Counter[Ops]:
        """Gives the bytes that the weights will take on each device."""

        @cache
        def unit(ops: Ops, inputs: int, format: Format | None) -> int:
            return sum(
                each.nbytes for each in buffers(ops.blank(ROW_UNIT, inputs, format, 1, None))
            )

        sizes: Counter[Ops] = Counter()
        for name, item in self.matrices.items():
            first = item.stack[0]
            for ops in [] if name in self.shared else item.placement.places:
                units = len(item.stack) * -(-first.outputs // ROW_UNIT)
                sizes[ops] += units * unit(ops, first.inputs, item.placement.format)
                if item.bias:
                    sizes[ops] += len(item.stack) * first.outputs * _constant_itemsize(ops)
        sizes[self.ops] += self._constant_bytes
        return sizes


def _constant_itemsize(ops: Ops, exact: bool = False) -> int:
    return ops.constant(torch.zeros(1), exact).itemsize


def buffers(matrix: Matrix) -> list[Tensor]:
    """Gives every tensor of a matrix that `Ops.fill` writes."""
    return [v for name, v in vars(matrix).items() if isinstance(v, Tensor) and name != "bias"]
