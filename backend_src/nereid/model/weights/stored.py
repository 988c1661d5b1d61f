"""A checkpoint's named tensors, in the encoding of their files.

Each format's reader lists them as `StoredTensor`. No value is read until a part of one is wanted.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.extents import Extent
from nereid.ops.quantized import (
    Format,
    Weight,
)

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class StoredTensor:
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

    @property
    def title(self) -> str:
        """How an error names it."""
        return f"{self.key} in {self.path.name}"

    def require_shape(self, shape: tuple[int, ...], implied_by: str) -> None:
        if self.shape != shape:
            raise StartupError(
                f"{self.title} has shape {list(self.shape)}, but {implied_by} implies {list(shape)}"
            )

    def require_type(self, *allowed: torch.dtype) -> None:
        if self.dtype not in allowed:
            raise StartupError(
                f"{self.title} is {self.dtype}, not {' or '.join(map(str, allowed))}"
            )

    def read_packed(self, *part: slice) -> Weight:
        """Reads as `read` does, but leaves a quantized matrix quantized."""
        return self.read(*part)

    def format_of(self, columns: range) -> Format | None:
        """The format in which `read_packed` gives these columns."""
        return self.format

    def order_of(self, columns: range) -> Tensor | None:
        """The `order` of inputs in which `read_packed` gives these columns."""
        return None

    def widening_of(self, columns: range) -> str | None:
        """Gives a note for the log, if these columns take clearly more memory than in the file."""
        return None

    def expert(self, index: int) -> "StoredTensor | None":
        """Gives one expert's matrix, if this is a quantized stack of them."""
        return None

    def sliced(self, index: int) -> "StoredTensor":
        """Gives the tensor at this index of the first axis. It must need no decoding."""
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
        """Gives a part's ranges along the first two axes. An axis that is absent has length 1."""
        sizes, cuts = (*self.shape, 1, 1), (*part, slice(None), slice(None))
        rows, columns = range(sizes[0])[cuts[0]], range(sizes[1])[cuts[1]]
        assert rows.step == columns.step == 1
        return rows, columns


class Weights:
    """A checkpoint's tensors by name. A missing, misshapen or unclaimed one is an error."""

    def __init__(
        self,
        tensors: Iterable[StoredTensor],
        prefix: str = "",
        ignored: tuple[str, ...] = (),
        read_as: object = None,
    ) -> None:
        self.read_as = read_as  # what, besides their files, decides the tensors' values
        self._unread: dict[str, StoredTensor] = {}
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

    def unclaimed(self) -> list[StoredTensor]:
        return list(self._unread.values())

    def keep_as(self, new_names: Mapping[str, str]) -> None:
        """Renames the tensors in `new_names`, and drops all others."""
        self._unread = {new: self._unread[old] for old, new in new_names.items()}

    def peek(self, name: str) -> StoredTensor:
        """Gives a tensor without claiming it."""
        if name not in self._unread:
            raise StartupError(f"{self._title} has no tensor {name}")
        return self._unread[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.peek(name).shape

    def take(self, name: str, *shape: int) -> Tensor:
        return self.claim(name, *shape).read()

    def claim(self, name: str, *shape: int) -> StoredTensor:
        """Checks a tensor's shape and marks it as used, without reading it."""
        self.peek(name).require_shape(shape, "the config")
        return self._unread.pop(name)

    def take_ids(
        self, name: str, count: int, below: int, relative: bool = False
    ) -> NDArray[np.int64]:
        """Reads token ids. If relative, each is stored as its distance from its own index."""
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
