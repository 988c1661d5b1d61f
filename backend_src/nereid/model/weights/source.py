"""The first step of loading: a checkpoint's named tensors, in their stored encoding.

A format's reader lists them as `Stored`. No value is read until a block of rows is wanted.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.extents import Extent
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
FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Stored:
    """One tensor of a checkpoint. A format that must decode it overrides `read`."""

    path: Path
    key: str
    shape: tuple[int, ...]
    loaded: Tensor | None = None
    format: Format | None = None
    extent: Extent | None = None  # unless it is loaded
    dtype: torch.dtype = torch.float32
    is_optional: bool = field(default=False, kw_only=True)  # a model need not have a place for it
    # It is [outputs, inputs] even in a family that stores floats the other way round.
    is_upright: ClassVar[bool] = False
    block_multiple: ClassVar[int] = 1  # of the usual size of a block of rows

    def read_packed(self, *part: slice) -> Weight:
        """As `read`, but a quantized matrix stays so."""
        return self.read(*part)

    def format_of(self, columns: range) -> Format | None:
        """What `read_packed` gives for these columns."""
        return self.format

    def order_of(self, columns: range) -> Tensor | None:
        """Likewise, the `order` of what it gives."""
        return None

    def widening_of(self, columns: range) -> str | None:
        """For the log, if that takes clearly more room than the file does."""
        return None

    def expert(self, index: int) -> "Stored | None":
        """One matrix of a quantized stack."""
        return None

    def sliced(self, index: int) -> "Stored":
        """At this index of its first axis. Only for a tensor that needs no decoding."""
        shape, extent = self.shape[1:], self.extent
        if extent:
            row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
            offset = extent.offset + index * extent.row_bytes
            extent = replace(extent, offset=offset, row_bytes=row_bytes)
        loaded = None if self.loaded is None else self.loaded[index]
        return replace(self, shape=shape, extent=extent, loaded=loaded)

    def read(self, *part: slice) -> Tensor:
        if self.loaded is not None:
            return self.loaded[part]
        assert self.extent
        rows, columns = self.ranges(part)
        rest = self.shape[2:]
        unit = math.prod(rest) * self.dtype.itemsize
        data = self.extent.read(rows, range(columns.start * unit, columns.stop * unit))
        shape = (len(rows), len(columns), *rest)[: len(self.shape)]
        if not data.size:
            return torch.empty(shape, dtype=self.dtype)
        values = torch.from_numpy(data).view(self.dtype).view(shape)
        return values[(slice(None), slice(None), *part[2:])] if part[2:] else values

    def ranges(self, part: tuple[slice, ...]) -> tuple[range, range]:
        """Along the first two axes. One that the tensor lacks has length 1."""
        sizes, cuts = (*self.shape, 1, 1), (*part, slice(None), slice(None))
        rows, columns = range(sizes[0])[cuts[0]], range(sizes[1])[cuts[1]]
        assert rows.step == columns.step == 1
        return rows, columns


class Weights:
    """A checkpoint's tensors by name. A missing, misshapen or unclaimed one is an error."""

    def __init__(
        self,
        tensors: Iterable[Stored],
        prefix: str = "",
        ignored: tuple[str, ...] = (),
        read_as: object = None,
    ) -> None:
        self.read_as = read_as  # what, besides their files, decides the tensors' values
        self._unread: dict[str, Stored] = {}
        for stored in tensors:
            name = stored.key.removeprefix(prefix)
            if name in self._unread:
                paths = f"{self._unread[name].path.name} and in {stored.path.name}"
                raise StartupError(f"{name} is there twice: in {paths}")
            if not stored.key.endswith(ignored):
                self._unread[name] = stored
        paths_used = {stored.path for stored in self._unread.values() if stored.path.name}
        self._title = paths_used.pop().name if len(paths_used) == 1 else "the checkpoint"

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._unread))

    def __copy__(self) -> "Weights":
        """Claims on the copy leave this one whole."""
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__ | {"_unread": dict(self._unread)}
        return other

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(stored.shape) for stored in self._unread.values())

    @property
    def paths(self) -> set[Path]:
        return {stored.path for stored in self._unread.values()}

    def unclaimed(self) -> list[Stored]:
        return list(self._unread.values())

    def keep_as(self, new_names: Mapping[str, str]) -> None:
        """Renames the tensors in `new_names`, and drops all others."""
        self._unread = {new: self._unread[old] for old, new in new_names.items()}

    def peek(self, name: str) -> Stored:
        """Leaves it unclaimed."""
        if name not in self._unread:
            raise StartupError(f"{self._title} has no tensor {name}")
        return self._unread[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.peek(name).shape

    def take(self, name: str, *shape: int) -> Tensor:
        return self.claim(name, *shape).read()

    def claim(self, name: str, *shape: int) -> Stored:
        """As `take`, for a tensor of which only parts will be read."""
        if self.shape(name) != shape:
            stored = self._unread[name]
            raise StartupError(
                f"{stored.key} in {stored.path.name} has shape {list(stored.shape)}, "
                f"but the config implies {list(shape)}"
            )
        return self._unread.pop(name)

    def take_ids(
        self, name: str, count: int, below: int, relative: bool = False
    ) -> NDArray[np.int64]:
        """Token ids. If relative, each is stored as its distance from its own index."""
        ids: NDArray[np.int64] = self.take(name, count).long().numpy() + np.arange(count) * relative
        if not 0 <= ids.min() <= ids.max() < below:
            raise StartupError(f"{name} names a token that is not in 0 to {below - 1}")
        return ids

    def check_all_taken(self) -> None:
        if left := [name for name, stored in self._unread.items() if not stored.is_optional]:
            stored = self._unread[min(left)]
            raise StartupError(
                f"{stored.path.name} holds {stored.key}, for which the config has no place"
            )


@dataclass(frozen=True)
class Source:
    """A matrix to be loaded: parts of stored tensors, which are read a block of rows at a time."""

    outputs: int
    inputs: int
    format: Format | None
    rows: Callable[[int, int], Weight]  # from, up to
    is_one_block: bool = False  # a part costs as much to make as the whole
    order: Tensor | None = field(default=None, compare=False)  # of its blocks, if it is reordered
    widenings: frozenset[str] = frozenset()  # see `Stored.widening_of`
    block_multiple: int = 1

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
    def stack(cls, parts: list["Source"]) -> "Source":
        """One below another."""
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
    def alike(cls, stack: list["Source"]) -> list["Source"]:
        """Experts' matrices in one format that holds them all. Each keeps its own order."""
        if len({source.format for source in stack}) == 1:
            return stack
        formats = [source.format and source.format._replace(reordered=False) for source in stack]
        joined = common_format(formats)
        is_reordered = any(source.order is not None for source in stack)
        to = joined and joined._replace(reordered=is_reordered)

        def converted(source: Source) -> Source:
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
    def computed(cls, outputs: int, inputs: int, make: Callable[[], Weight]) -> "Source":
        """For a small matrix that is computed whole, not read from a file."""
        return cls(outputs, inputs, None, lambda start, stop: as_floats(make())[start:stop], True)

    @classmethod
    def of_columns(cls, stored: Stored, expert: int, outputs: list[int], inputs: range) -> "Source":
        """Chosen outputs of one expert's matrix, in a stack stored [experts, inputs, outputs]."""

        def read() -> Tensor:
            part = slice(expert, expert + 1), slice(inputs.start, inputs.stop)
            return stored.read(*part)[0].T[outputs]

        return cls.computed(len(outputs), len(inputs), read)

    def blocks(self, to: Format | None) -> Iterator[tuple[int, Weight]]:
        """Each block's first row, and its rows in the format `to`."""
        rows = max(1, BLOCK_VALUES * self.block_multiple // self.inputs // ROW_UNIT) * ROW_UNIT
        rows = self.outputs if self.is_one_block else rows
        for start in range(0, self.outputs, rows):
            block = self.rows(start, min(start + rows, self.outputs))
            if to != self.format:
                block = quantize(as_floats(block), to) if to else as_floats(block)
            yield start, block

    def equals(self, other: "Source") -> bool:
        pairs = zip(self.blocks(None), other.blocks(None), strict=True)
        return all(as_floats(a).equal(as_floats(b)) for (_, a), (_, b) in pairs)

    def reordered(self, order: list[int]) -> "Source":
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
