"""Weights that are read only when, and as far as, they are wanted."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from nereid.model.weights import Stored
from nereid.ops.quantized import Format, Weight, as_floats, common_format, join_rows, pick_rows


@dataclass(frozen=True)
class Source:
    outputs: int
    inputs: int
    format: Format | None
    rows: Callable[[int, int], Weight]  # from, up to

    @classmethod
    def of(
        cls,
        stored: Stored,
        rows: range | None = None,
        columns: range | None = None,
        transposed: bool = False,
        expert: int | None = None,
    ) -> "Source":
        """A part of a checkpoint's matrix, or of one expert's in a stack of them.

        If transposed, that is stored [inputs, outputs].
        """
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

        format = None if transposed else stored.format
        return cls(len(kept), across.stop - across.start, format, read)

    @classmethod
    def stack(cls, parts: list["Source"]) -> "Source":
        joined = common_format([part.format for part in parts])

        def read(start: int, stop: int) -> Weight:
            pieces = []
            for part in parts:
                if start < part.outputs and stop > 0:
                    pieces.append(part.rows(max(start, 0), min(stop, part.outputs)))
                start, stop = start - part.outputs, stop - part.outputs
            return join_rows(pieces, joined)

        return cls(sum(part.outputs for part in parts), parts[0].inputs, joined, read)

    @classmethod
    def computed(cls, outputs: int, inputs: int, make: Callable[[], Weight]) -> "Source":
        """For a small one that cannot be made in blocks."""
        return cls(outputs, inputs, None, lambda start, stop: as_floats(make())[start:stop])

    def reordered(self, order: list[int]) -> "Source":
        """Row n becomes this one's row `order[n]`. Rows should not move far."""

        def read(start: int, stop: int) -> Weight:
            wanted = torch.tensor(order[start:stop])
            first = int(wanted.min())
            return pick_rows(self.rows(first, int(wanted.max()) + 1), wanted - first)

        return Source(len(order), self.inputs, self.format, read)
