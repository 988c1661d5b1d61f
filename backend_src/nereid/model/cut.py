"""Says which rows or columns of a checkpoint's weight go into a matrix."""

from itertools import accumulate
from typing import NamedTuple

from nereid.model.shard import scaled


class Cut(NamedTuple):
    """An axis of a weight, and its kept ranges, in order. An axis of inputs keeps one range."""

    size: int
    kept: list[range]

    @classmethod
    def of(cls, axis: "int | Cut") -> "Cut":
        return axis if isinstance(axis, Cut) else cls(axis, [range(axis)])

    @classmethod
    def of_heads(cls, count: int, kept: range, width: int) -> "Cut":
        return cls(count * width, [scaled(kept, width)])

    @classmethod
    def interleaved(cls, count: int, kept: range, widths: list[int]) -> "list[Cut]":
        """Gives a cut for each part, where each of `count` heads has parts of these widths."""
        *starts, step = accumulate(widths, initial=0)
        return [
            cls(count * step, [range(n * step + start, n * step + start + width) for n in kept])
            for start, width in zip(starts, widths, strict=True)
        ]

    @classmethod
    def side_by_side(cls, cuts: "list[Cut]") -> "list[Cut]":
        """Lays the cuts' axes end to end, and gives each cut as one of the joined axis."""
        *starts, size = accumulate((cut.size for cut in cuts), initial=0)
        return [
            cls(size, [range(start + part.start, start + part.stop) for part in cut.kept])
            for cut, start in zip(cuts, starts, strict=True)
        ]

    @classmethod
    def union(cls, cuts: "list[Cut]") -> "Cut":
        """Joins cuts of one axis into one, which keeps their ranges in this order."""
        return cls(cuts[0].size, [part for cut in cuts for part in cut.kept])

    @classmethod
    def end_to_end(cls, cuts: "list[Cut]") -> "Cut":
        return cls.union(cls.side_by_side(cuts))

    @property
    def indices(self) -> list[int]:
        return [index for part in self.kept for index in part]

    @property
    def width(self) -> int:
        """How many rows or columns are kept."""
        return sum(map(len, self.kept))
