"""The last step of loading: writes a plan's matrices into their final buffers, a block at a time.

A live update is a new plan, written into the buffers that exist.
"""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from nereid.errors import StartupError
from nereid.model.lora.projection import Projections
from nereid.model.weights.plan import LoadPlan, Placer, Read, buffers
from nereid.model.weights.source import MatrixSource
from nereid.ops.interface import LowRank, Matrix, Ops
from nereid.ops.placed import PlacedMatrix


class DirectFill(Placer):
    """Writes each matrix at once and as it is stored, for a small model that needs no plan."""

    def matrix(
        self,
        modules: tuple[str, ...],
        stack: list[MatrixSource],
        bias: Read | None = None,
        key: str = "",
    ) -> Matrix:
        stack = MatrixSource.alike(stack)
        first = stack[0]
        placed = None if bias is None else self.ops.constant(bias())
        matrix = self.ops.blank(first.outputs, first.inputs, first.format, len(stack), placed)
        for index, source in enumerate(stack):
            for start, block in source.blocks(first.format):
                self.ops.fill(matrix, index, start, block)
        return matrix

    def constant(self, name: str, read: Read, exact: bool = False) -> Tensor:
        return self.ops.constant(read(), exact)


class WeightBuffers(Placer):
    """A served model's weights. Its matrices are blank until `write_matrices`."""

    def __init__(self, ops: Ops, plan: LoadPlan) -> None:
        super().__init__(ops)
        self._main, self._shared, self._policy = plan.ops, plan.shared, plan.policy
        # Not the plan itself, whose sources may keep a file mapped.
        self._placements = {key: item.placement for key, item in plan.matrices.items()}
        self._stored = {key: item.stack[0].format for key, item in plan.matrices.items()}
        self._copies: dict[str, dict[Ops, Matrix]] = {}
        self._constants: dict[str, Tensor] = {}
        self.low_ranks: dict[Projections, LowRank] = {}  # set before the model is built

    def matrix(
        self,
        modules: tuple[str, ...],
        stack: list[MatrixSource],
        bias: Read | None = None,
        key: str = "",
    ) -> Matrix:
        key = key or modules[0]
        placement, shape = self._placements[key], (stack[0].outputs, stack[0].inputs)
        copies = self._copies[key] = {
            ops: ops.blank(
                *shape, placement.format, len(stack), ops.constant(bias()) if bias else None
            )
            for ops in placement.places
        }
        if placement.places == [self._main]:
            return copies[self._main]
        return PlacedMatrix.of(copies, placement.prefill, placement.decode)

    def constant(self, name: str, read: Read, exact: bool = False) -> Tensor:
        self._constants[name] = self.ops.constant(read(), exact)
        return self._constants[name]

    def with_lora_slots(self, matrix: Matrix, parts: Projections) -> Matrix:
        return replace(matrix, low_rank=self.low_ranks.get(parts))

    def can_share(self, module: str, own: MatrixSource | None, other: MatrixSource) -> bool:
        return module in self._shared

    def can_stack(self, one: str, other: str) -> bool:
        return self._policy.treats_alike(one, other)

    def buffers(self) -> list[Tensor]:
        """Gives every tensor that `write_matrices` fills."""
        matrices = (matrix for copies in self._copies.values() for matrix in copies.values())
        return [buffer for matrix in matrices for buffer in buffers(matrix)]

    def layout(self) -> object:
        """The format, kernels and dtype of each matrix, which decide the bytes of `buffers`."""
        return [
            (key, matrix.format, ops.description.partition(",")[0], ops.dtype)  # omits threads
            for key, copies in self._copies.items()
            for ops, matrix in copies.items()
        ]

    def check_fits(self, new: LoadPlan) -> None:
        """Refuses a plan that cannot be written into these buffers."""
        for key in sorted({*new.constants, *new.matrices} - {*self._constants, *self._placements}):
            raise StartupError(f"it has other tensors than the served model: {key}")
        for key, item in new.matrices.items():
            if any(source.format != self._stored[key] for source in item.stack):
                raise StartupError(f"{key} is stored in another format than the served one")
            if key in self._shared and not new.is_shared(key):
                raise StartupError(f"{key} shares the embedding's table, but now differs from it")

    def write_matrices(self, plan: LoadPlan) -> Iterator[int]:
        """Writes the matrices a block at a time, and yields the count of values in each block."""
        for key, item in plan.matrices.items():
            for index, source in enumerate(item.stack if key in self._copies else []):
                for start, block in source.blocks(self._placements[key].format):
                    for ops, matrix in self._copies[key].items():
                        ops.fill(matrix, index, start, block)
                    yield len(block) * source.inputs

    def rewrite_constants(self, plan: LoadPlan) -> None:
        for name, (read, exact) in plan.constants.items():
            self._constants[name].copy_(self.ops.constant(read(), exact))
        for key, item in plan.matrices.items():
            for ops, matrix in self._copies.get(key, {}).items():
                if item.bias and matrix.bias is not None:
                    matrix.bias.copy_(ops.constant(item.bias()))
