"""The buffers that a model's weights live in. A load and an update fill them in the same way."""

from collections.abc import Collection, Iterator
from typing import TypeVar

from torch import Tensor

from nereid.errors import StartupError
from nereid.model.inventory import Inventory, buffers
from nereid.model.placer import Placer, Read, blocks
from nereid.model.sources import Source
from nereid.ops.interface import Matrix, Ops
from nereid.ops.placed import Placed

T = TypeVar("T")


class Holdings(Placer):
    """Leaves the matrices that it gives to a loader blank, until `write_matrices`."""

    def __init__(self, ops: Ops, inventory: Inventory) -> None:
        super().__init__(ops)
        self._main, self._twins = inventory.ops, inventory.twins
        # Not the inventory itself, whose sources may keep a file mapped.
        self._choices = {name: item.choice for name, item in inventory.matrices.items()}
        self._stored = {name: item.stack[0].format for name, item in inventory.matrices.items()}
        self._copies: dict[str, dict[Ops, Matrix]] = {}
        self._constants: dict[str, Tensor] = {}

    def matrix(
        self, modules: tuple[str, ...], stack: list[Source], bias: Read | None = None
    ) -> Matrix:
        choice, shape = self._choices[modules[0]], (stack[0].outputs, stack[0].inputs)
        copies = self._copies[modules[0]] = {
            ops: ops.blank(
                *shape, choice.format, len(stack), ops.constant(bias()) if bias else None
            )
            for ops in choice.places
        }
        if choice.places == [self._main]:
            return copies[self._main]
        return Placed.of(copies, choice.prefill, choice.decode)

    def constant(self, name: str, read: Read, exact: bool = False) -> Tensor:
        self._constants[name] = super().constant(name, read, exact)
        return self._constants[name]

    def can_share(self, module: str, own: Source | None, other: Source) -> bool:
        return module in self._twins

    def buffers(self) -> list[Tensor]:
        """All that `write_matrices` fills."""
        matrices = (matrix for copies in self._copies.values() for matrix in copies.values())
        return [buffer for matrix in matrices for buffer in buffers(matrix)]

    def layout(self) -> object:
        """What those hold."""
        return [
            (name, matrix.format, ops.description.partition(",")[0], ops.dtype)  # not its threads
            for name, copies in self._copies.items()
            for ops, matrix in copies.items()
        ]

    def check_fits(self, new: Inventory) -> None:
        _matched(self._constants, new.constants)
        for name, item in _matched(self._choices, new.matrices).items():
            if any(source.format != self._stored[name] for source in item.stack):
                raise StartupError(f"{name} is stored in another format than the served one")
            if name in self._twins and not new.is_twin(item.modules[0]):
                raise StartupError(f"{name} shares the embedding's table, but now differs from it")

    def write_matrices(self, inventory: Inventory) -> Iterator[int]:
        """Yields the count of values in each block."""
        items = _matched(self._choices, inventory.matrices)
        for name, copies in self._copies.items():
            for index, source in enumerate(items[name].stack):
                for start, block in blocks(source, self._choices[name].format):
                    for ops, matrix in copies.items():
                        ops.fill(matrix, index, start, block)
                    yield len(block) * source.inputs

    def rewrite_constants(self, inventory: Inventory) -> None:
        for name, (read, exact) in _matched(self._constants, inventory.constants).items():
            self._constants[name].copy_(self.ops.constant(read(), exact))
        for name, item in _matched(self._choices, inventory.matrices).items():
            for ops, matrix in self._copies.get(name, {}).items():
                if item.bias and matrix.bias is not None:
                    matrix.bias.copy_(ops.constant(item.bias()))


def _matched(held: Collection[str], new: dict[str, T]) -> dict[str, T]:
    """By name, or else by order: a mixture's names depend on whether its experts are fused."""
    if len(held) != len(new):
        raise StartupError(f"it has other tensors than the served model: {min({*held} ^ {*new})}")
    return {name: new.get(name, item) for name, item in zip(held, new.values(), strict=True)}
