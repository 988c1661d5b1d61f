"""A matrix to be loaded, put together from parts of stored tensors and read in blocks of rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nereid.model.weights.stored import StoredTensor
from nereid.ops.interface import ROW_UNIT
from nereid.ops.quantize import quantize
from nereid.ops.quantized import (
    Format,
    Quantized,
    Weight,
    as_floats,
    common_format,
    join_rows,
    pick_rows,
)

BLOCK_VALUES = 1 << 18


@dataclass(frozen=True)
class MatrixSource:
    """A matrix to be loaded: parts of stored tensors, which are read a block of rows at a time."""

    outputs: int
    inputs: int
    format: Format | None
    rows: Callable[[int, int], Weight]  # reads the rows from a start up to a stop
    is_one_block: bool = False  # a part costs as much to make as the whole
    order: Tensor | None = field(default=None, compare=False)  # of its blocks, if it is reordered
    widenings: frozenset[str] = frozenset()  # see `StoredTensor.widening_of`
    block_multiple: int = 1

    @classmethod
    def of(
        cls,
        stored: StoredTensor,
        rows: range | None = None,
        columns: range | None = None,
        transposed: bool = False,
        expert: int | None = None,
    ) -> "MatrixSource":
        """Describes a part of a checkpoint's matrix, or of one expert's in a stack of them.

        If transposed, that is stored [inputs, outputs].
        """
        if expert is not None and (own := stored.expert(expert)):
            stored, expert = own, None
        outputs, inputs = stored.shape[:-3:-1] if transposed else stored.shape[-2:]
        kept = range(outputs) if rows is None else rows
        across = slice(0, inputs) if columns is None else slice(columns.start, columns.stop)

        def read(start: int, stop: int) -> Weight:
            down = slice(kept.start + start, kept.start + stop)
            part = (across, down) if transposed else (down, across)
            if expert is not None:
                values = stored.read(slice(expert, expert + 1), *part)[0]
                return values.T if transposed else values
            return stored.read(*part).T if transposed else stored.read_packed(*part)

        wanted = range(across.start, across.stop)
        if transposed:
            return cls(len(kept), len(wanted), None, read)
        return cls(
            *(len(kept), len(wanted), stored.format_of(wanted), read),
            order=stored.order_of(wanted),
            widenings=frozenset(filter(None, [stored.widening_of(wanted)])),
            block_multiple=stored.block_multiple,
        )

    @classmethod
    def stack(cls, parts: list["MatrixSource"]) -> "MatrixSource":
        """Stacks matrices one below another, in a format that holds them all."""
        formats, first = [part.format for part in parts], parts[0]
        is_one_order = all(same_order(part.order, first.order) for part in parts)
        joined = common_format(formats) if is_one_order else None

        def read(start: int, stop: int) -> Weight:
            pieces = []
            for part in parts:
                if start < part.outputs and stop > 0:
                    pieces.append(part.rows(max(start, 0), min(stop, part.outputs)))
                start, stop = start - part.outputs, stop - part.outputs
            return join_rows(pieces, joined)

        return cls(
            *(sum(part.outputs for part in parts), first.inputs, joined, read),
            order=first.order if joined else None,
            widenings=_joining(formats, joined).union(*(part.widenings for part in parts)),
            block_multiple=first.block_multiple,
        )

    @classmethod
    def alike(cls, stack: list["MatrixSource"]) -> list["MatrixSource"]:
        """Converts experts' matrices to one format that holds them all. Each keeps its order."""
        if len({source.format for source in stack}) == 1:
            return stack
        formats = [source.format and source.format._replace(reordered=False) for source in stack]
        joined = common_format(formats)
        is_reordered = any(source.order is not None for source in stack)
        to = joined and joined._replace(reordered=is_reordered)

        def converted(source: MatrixSource) -> MatrixSource:
            order = source.order
            if is_reordered and order is None:
                order = torch.arange(source.inputs, dtype=torch.int32)

            def read(start: int, stop: int) -> Weight:
                block = source.rows(start, stop)
                if not (to and isinstance(block, Quantized)):
                    return as_floats(block)
                own = block.format._replace(reordered=is_reordered)
                return replace(block, format=own, order=order).widened(to)

            widenings = source.widenings | _joining(formats, joined)
            return replace(
                source, format=to, rows=read, order=order if to else None, widenings=widenings
            )

        return list(map(converted, stack))

    @classmethod
    def computed(cls, outputs: int, inputs: int, make: Callable[[], Weight]) -> "MatrixSource":
        """Describes a small matrix that is computed whole, not read from a file."""
        return cls(outputs, inputs, None, lambda start, stop: as_floats(make())[start:stop], True)

    @classmethod
    def of_columns(
        cls, stored: StoredTensor, expert: int, outputs: list[int], inputs: range
    ) -> "MatrixSource":
        """Describes chosen outputs of one expert, in a stack stored [experts, inputs, outputs]."""

        def read() -> Tensor:
            part = slice(expert, expert + 1), slice(inputs.start, inputs.stop)
            return stored.read(*part)[0].T[outputs]

        return cls.computed(len(outputs), len(inputs), read)

    def blocks(self, to: Format | None) -> Iterator[tuple[int, Weight]]:
        """Yields each block's first row, and its rows in the format `to`."""
        rows = max(1, BLOCK_VALUES * self.block_multiple // self.inputs // ROW_UNIT) * ROW_UNIT
        rows = self.outputs if self.is_one_block else rows
        for start in range(0, self.outputs, rows):
            block = self.rows(start, min(start + rows, self.outputs))
            if to != self.format:
                block = quantize(as_floats(block), to) if to else as_floats(block)
            yield start, block

    def equals(self, other: "MatrixSource") -> bool:
        pairs = zip(self.blocks(None), other.blocks(None), strict=True)
        return all(as_floats(a).equal(as_floats(b)) for (_, a), (_, b) in pairs)

    def reordered(self, order: list[int]) -> "MatrixSource":
        """Row n becomes this one's row `order[n]`. Rows should not move far."""

        def read(start: int, stop: int) -> Weight:
            wanted = torch.tensor(order[start:stop])
            first = int(wanted.min())
            return pick_rows(self.rows(first, int(wanted.max()) + 1), wanted - first)

        return replace(self, outputs=len(order), rows=read, is_one_block=False)


def same_order(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else one.equal(other)


def _joining(formats: list[Format | None], joined: Format | None) -> frozenset[str]:
    """What the log says of matrices that must share a format."""
    if all(format == joined for format in formats):
        return frozenset()
    fate = "widened without loss" if joined else "dequantized to floats"
    return frozenset([f"experts that are not all quantized alike are {fate}"])
