"""What an adapter must know of a matrix: which part of which module each of its rows is."""

from typing import NamedTuple


class Projection(NamedTuple):
    """One module's part of a matrix, on one rank."""

    module: str
    shape: tuple[int, int]  # the whole module's outputs and inputs
    rows: tuple[range, ...]  # the outputs that the matrix has
    order: tuple[int, ...]  # the order of those outputs, or empty if it is unchanged
    columns: range  # the inputs that the matrix has

    @property
    def width(self) -> int:
        return sum(map(len, self.rows))


Projections = tuple[Projection, ...]  # those that one matrix stacks
