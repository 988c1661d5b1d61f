"""Strict access to a checkpoint's tensors: a missing, misshapen or unused one is an error."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.extents import Extent
from nereid.ops.quantized import Format, Weight

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Stored:
    path: Path
    key: str
    shape: tuple[int, ...]
    loaded: Tensor | None = None
    format: Format | None = None
    extent: Extent | None = None  # unless it is loaded
    dtype: torch.dtype = torch.float32

    def read_packed(self, *part: slice) -> Weight:
        """As `read`, but a quantized matrix stays so."""
        return self.read(*part)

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
    def __init__(
        self, tensors: Iterable[Stored], prefix: str = "", ignored: tuple[str, ...] = ()
    ) -> None:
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

    def unclaimed(self) -> list[Stored]:
        return list(self._unread.values())

    def keep_as(self, new_names: Mapping[str, str]) -> None:
        """Renames these, and drops the rest."""
        self._unread = {new: self._unread[old] for old, new in new_names.items()}

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._unread:
            raise StartupError(f"{self._title} has no tensor {name}")
        return self._unread[name].shape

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
        if self._unread:
            stored = self._unread[min(self._unread)]
            raise StartupError(
                f"{stored.path.name} holds {stored.key}, for which the config has no place"
            )
