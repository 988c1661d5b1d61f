"""Strict access to a checkpoint's tensors: a missing, misshapen or unused one is an error."""

import json
import math
import pickle
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.extents import Extent, stamp_of
from nereid.ops.quantized import Format, Weight

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = FLOATS | {
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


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
        self, files: Sequence[Path | Stored], prefix: str = "", ignored: tuple[str, ...] = ()
    ) -> None:
        self._unread: dict[str, Stored] = {}
        for item in files:
            for stored in [item] if isinstance(item, Stored) else contents(item):
                name = stored.key.removeprefix(prefix)
                if name in self._unread:
                    paths = f"{self._unread[name].path.name} and in {stored.path.name}"
                    raise StartupError(f"{name} is there twice: in {paths}")
                if not stored.key.endswith(ignored):
                    self._unread[name] = stored
        self.parameter_count = sum(math.prod(stored.shape) for stored in self._unread.values())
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

    def unclaimed(self) -> list[Stored]:
        return list(self._unread.values())

    def keep_only(self, prefix: str) -> None:
        """If any name has this prefix: drops the prefix from those, and drops the rest."""
        kept = {k.removeprefix(prefix): v for k, v in self._unread.items() if k.startswith(prefix)}
        self._unread = kept or self._unread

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


def contents(path: Path) -> list[Stored]:
    if not path.is_file():
        raise StartupError(f"{path.name} is missing")
    return _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)


def _safetensors(path: Path) -> list[Stored]:
    stamp = stamp_of(path.stat())
    try:
        # The library checks the header against the file, but it tells no offsets. Reading through
        # it would parse the header again for each block, or else keep the file's pages mapped.
        with safe_open(path, "np"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except SafetensorError as cause:
        raise StartupError(f"{path.name} is damaged or incomplete: {cause}") from cause
    header.pop("__metadata__", None)
    found = []
    for key, entry in sorted(header.items()):
        if entry["dtype"] not in DTYPES:
            raise StartupError(f"{key} in {path.name} has the unsupported type {entry['dtype']}")
        shape, dtype = tuple(entry["shape"]), DTYPES[entry["dtype"]]
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        extent = Extent(path, stamp, start + entry["data_offsets"][0], row_bytes)
        found.append(Stored(path, key, shape, extent=extent, dtype=dtype))
    return found


def _pickled(path: Path) -> list[Stored]:
    try:
        # Read this way, a pickle can run no code.
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return [
            Stored(path, key, tuple(values.shape), values.detach(), dtype=values.dtype)
            for key, values in tensors.items()
        ]
    except (pickle.UnpicklingError, AttributeError) as cause:
        # Not torch's message, which advises loading it unsafely.
        raise StartupError(f"{path.name} is damaged, or holds more than tensors") from cause
    except Exception as cause:
        raise StartupError(f"{path.name} is damaged or incomplete: {cause!r}") from cause
