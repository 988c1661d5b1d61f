"""A tensor of a GGUF file, read with the converter's changes undone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.gguf.blocks import QUANTIZED, unpack, widening
from nereid.model.gguf.fields import Bytes
from nereid.model.gguf.header import TensorInfo
from nereid.model.weights.stored import StoredTensor
from nereid.ops.quantized import Format, Quantized, Weight, as_floats, picked_format

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Wanted rows at most this far apart are read in one call, with the rows between them.
MAX_ROW_GAP = 8

Order = NDArray[Any]  # for each original row or column, its index in the file


@dataclass(frozen=True)
class ConvertedTensor(StoredTensor):
    kind: str = "F32"
    row_order: Order | None = field(default=None, compare=False)
    column_order: Order | None = field(default=None, compare=False)
    undo: Callable[[Tensor], Tensor] | None = None  # gives each original value from the stored one

    @classmethod
    def of(cls, name: str, entry: TensorInfo) -> "ConvertedTensor":
        kind, shape, extent = entry
        if kind not in FLOATS and (kind not in QUANTIZED or len(shape) != 2):
            known = ", ".join([*FLOATS, *QUANTIZED] if len(shape) == 2 else FLOATS)
            raise StartupError(
                f"{name} in {extent.path.name} is {kind}, which is not one of {known}"
            )
        format = QUANTIZED[kind][0] if kind in QUANTIZED else None
        dtype = FLOATS.get(kind, torch.float32)
        return cls(extent.path, name, shape, None, format, extent, dtype, kind)

    def with_rows(self, order: Order) -> "ConvertedTensor":
        self._require_size(0, len(order))
        return replace(self, row_order=order)

    def with_columns(self, order: Order) -> "ConvertedTensor":
        """A quantized matrix stays so only if the values that share a scale stay together."""
        self._require_size(1, len(order))
        group = self.format.group if self.format else 1
        are_groups_whole = (order % group == np.arange(len(order)) % group).all() and (
            np.ptp(order.reshape(-1, group), axis=1) < group
        ).all()
        return replace(self, column_order=order, format=self.format if are_groups_whole else None)

    def unsqueezed(self, axis: int) -> "ConvertedTensor":
        assert self.extent
        if self.format:
            raise StartupError(f"{self.title} is {self.kind}, and must be floats")
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        extent = replace(self.extent, row_bytes=math.prod(shape[1:]) * self.dtype.itemsize)
        return replace(self, shape=shape, extent=extent)

    def read(self, *part: slice) -> Tensor:
        values = as_floats(self._read_rows(self.ranges(part)[0]))
        if self.column_order is not None:
            values = values[:, torch.from_numpy(self.column_order)]
        values = values[(slice(None), *part[1:])]
        return self.undo(values.float()) if self.undo else values

    def read_packed(self, *part: slice) -> Weight:
        if not self.format:
            return self.read(*part)
        (rows, columns), group = self.ranges(part), self.format.group
        if columns.start % group or columns.stop % group:
            raise StartupError(
                f"{self.title} cannot be cut inside its groups of {group} "
                "values; choose another --tensor-parallel"
            )
        whole = self._read_rows(rows)
        assert isinstance(whole, Quantized)
        is_whole = len(columns) == self.shape[1] and self.column_order is None
        return whole if is_whole else whole.pick_groups(self._groups(columns))

    def format_of(self, columns: range) -> Format | None:
        return self.format and picked_format(self.format, self._groups(columns))

    def widening_of(self, columns: range) -> str | None:
        if self.kind in QUANTIZED and not self.format:
            return f"{self.kind} with its columns in another order is dequantized to floats"
        return self.format and widening(self.kind)

    def _groups(self, columns: range) -> Tensor:
        """Where the file has the groups of these columns."""
        assert self.format
        group, order = self.format.group, self.column_order
        firsts = np.arange(columns.start, columns.stop, group)
        return torch.from_numpy((firsts if order is None else order[firsts]) // group)

    def read_bytes(self, rows: range) -> Bytes:
        """Gives [rows, bytes], in ggml's encoding of `kind`."""
        assert self.extent
        if self.row_order is None:
            return self.extent.read(rows)
        wanted = self.row_order[rows.start : rows.stop]
        ascending = np.sort(wanted)
        runs = np.split(ascending, np.flatnonzero(np.diff(ascending) > MAX_ROW_GAP) + 1)
        pieces = [self.extent.read(range(run[0], run[-1] + 1))[run - run[0]] for run in runs]
        data: Bytes = np.concatenate(pieces)
        return data[np.searchsorted(ascending, wanted)]

    def _read_rows(self, rows: range) -> Weight:
        shape = (len(rows), *self.shape[1:])
        if not math.prod(shape):
            return torch.empty(shape, dtype=self.dtype)
        if self.kind in QUANTIZED:
            return unpack(self.read_bytes(rows), self.kind)
        return torch.from_numpy(self.read_bytes(rows)).view(self.dtype).view(shape)

    def _require_size(self, axis: int, size: int) -> None:
        if self.shape[axis : axis + 1] != (size,):
            raise StartupError(
                f"{self.title} has shape {list(self.shape)}, "
                f"but the metadata implies {size} {('rows', 'columns')[axis]}"
            )
