"""Puts the weights that a loader describes on their device."""

from collections.abc import Callable, Iterator

from torch import Tensor

from nereid.model.sources import Source
from nereid.ops.interface import ROW_UNIT, Matrix, Ops
from nereid.ops.quantize import quantize
from nereid.ops.quantized import Format, Weight, as_floats

BLOCK_VALUES = 1 << 18
Read = Callable[[], Tensor]


class Placer:
    """A loader reads no values itself, so a pass with another placer can size or check a model."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops  # those that the model is to run on

    def matrix(
        self, modules: tuple[str, ...], stack: list[Source], bias: Read | None = None
    ) -> Matrix:
        """`modules` are the checkpoint's names for what it holds. The first is unique to it."""
        first = stack[0]
        placed = None if bias is None else self.ops.constant(bias())
        matrix = self.ops.blank(first.outputs, first.inputs, first.format, len(stack), placed)
        for index, source in enumerate(stack):
            for start, block in blocks(source, first.format):
                self.ops.fill(matrix, index, start, block)
        return matrix

    def constant(self, name: str, read: Read, exact: bool = False) -> Tensor:
        return self.ops.constant(read(), exact)

    def can_share(self, module: str, own: Source | None, other: Source) -> bool:
        """Whether a module that the config ties to another needs no matrix of its own."""
        return own is None or are_equal(own, other)


def blocks(source: Source, to: Format | None) -> Iterator[tuple[int, Weight]]:
    """Each block's first row, and its rows in this format."""
    rows = max(1, BLOCK_VALUES // source.inputs // ROW_UNIT) * ROW_UNIT
    for start in range(0, source.outputs, rows):
        block = source.rows(start, min(start + rows, source.outputs))
        if to != source.format:
            block = quantize(as_floats(block), to) if to else as_floats(block)
        yield start, block


def are_equal(one: Source, other: Source) -> bool:
    pairs = zip(blocks(one, None), blocks(other, None), strict=True)
    return all(as_floats(a).equal(as_floats(b)) for (_, a), (_, b) in pairs)
