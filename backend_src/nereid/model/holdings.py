"""The buffers that a model's weights live in. A load and an update fill them in the same way."""

from collections.abc import Iterator

from torch import Tensor

from nereid.model.inventory import Inventory, buffers
from nereid.model.placer import Placer, Read, blocks
from nereid.model.policy import Choice
from nereid.model.sources import Source
from nereid.ops.interface import Matrix, Ops
from nereid.ops.placed import Placed


class Holdings(Placer):
    """Leaves the matrices that it gives to a loader blank, until `write_matrices`."""

    def __init__(self, ops: Ops, main: Ops, choices: dict[str, Choice], twins: set[str]) -> None:
        super().__init__(ops)
        self._main, self.choices, self.twins = main, choices, twins
        self._copies: dict[str, dict[Ops, Matrix]] = {}
        self._constants: dict[str, Tensor] = {}

    def matrix(
        self, modules: tuple[str, ...], stack: list[Source], bias: Read | None = None
    ) -> Matrix:
        choice, shape = self.choices[modules[0]], (stack[0].outputs, stack[0].inputs)
        copies = self._copies[modules[0]] = {
            ops: ops.blank(*shape, choice.format, len(stack), bias and ops.constant(bias()))
            for ops in choice.places
        }
        if choice.places == [self._main]:
            return copies[self._main]
        return Placed.of(copies, choice.prefill, choice.decode)

    def constant(self, name: str, read: Read, exact: bool = False) -> Tensor:
        self._constants[name] = super().constant(name, read, exact)
        return self._constants[name]

    def can_share(self, module: str, own: Source | None, other: Source) -> bool:
        return module in self.twins

    def buffers(self) -> list[Tensor]:
        """All that `write_matrices` fills."""
        matrices = (matrix for copies in self._copies.values() for matrix in copies.values())
        return [buffer for matrix in matrices for buffer in buffers(matrix)]

    def write_matrices(self, inventory: Inventory) -> Iterator[int]:
        """Yields the count of values in each block."""
        for name, copies in self._copies.items():
            for index, source in enumerate(inventory.matrices[name].stack):
                for start, block in blocks(source, self.choices[name].format):
                    for ops, matrix in copies.items():
                        ops.fill(matrix, index, start, block)
                    yield len(block) * source.inputs

    def rewrite_constants(self, inventory: Inventory) -> None:
        for name, held in self._constants.items():
            read, exact = inventory.constants[name]
            held.copy_(self.ops.constant(read(), exact))
        for name, copies in self._copies.items():
            for ops, matrix in copies.items():
                if (bias := inventory.matrices[name].bias) and matrix.bias is not None:
                    matrix.bias.copy_(ops.constant(bias()))
