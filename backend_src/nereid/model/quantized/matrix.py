"""What all the quantized matrices of folders share: codes, with a scale for each group of inputs.

A format's reader says how to get those. This chooses the encoding for any cut of the matrix.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from math import gcd

import torch
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.weights.stored import StoredTensor
from nereid.ops.quantized import STEP_BLOCK, Format, Quantized, Weight


@dataclass(frozen=True, kw_only=True)
class ScaledMatrix(StoredTensor, ABC):
    encoding: Format  # of the file, whose groups may have any size, and whose last may be short
    order: Tensor | None = field(default=None, compare=False)  # the inputs, group after group
    factor: float = 1  # with steps: the one that all of them share
    is_upright = True

    @abstractmethod
    def codes(self, rows: range) -> Tensor:
        """Reads these rows' codes, as the [rows, inputs] of `Quantized`."""

    @abstractmethod
    def scales(self, rows: range) -> Tensor:
        """Reads these rows' scales, as float32 [rows, groups]."""

    def zeros(self, rows: range) -> Tensor:
        """Reads each group's zero point, which is the unsigned code that stands for 0."""
        return torch.full_like(self.scales(rows), self.encoding.bias)

    def format_of(self, columns: range) -> Format | None:
        own, is_whole = self.encoding, len(columns) == self.shape[1]
        if self.order is not None and not is_whole:
            raise StartupError(
                f"{self.title} is quantized with act-order, which scatters its "
                "groups over the inputs, so --tensor-parallel cannot split it"
            )
        if own.bits <= 4 and len(columns) % 2:
            return None
        group = gcd(own.group, columns.start, columns.stop)
        if columns.start // own.group == (columns.stop - 1) // own.group and not own.steps:
            group = 0
        elif group % 32:
            group = gcd(group, 16)
        if group % 16 == 0:
            return own._replace(group=group, reordered=self.order is not None)
        if is_whole or own.group % 16:
            return None
        raise StartupError(
            f"{self.title} cannot be cut at input {columns.start or columns.stop}"
            f", inside its groups of {own.group} values; choose another --tensor-parallel"
        )

    def widening_of(self, columns: range) -> str | None:
        format, size = self.format_of(columns), self.encoding.group
        if not format:
            return f"groups of {size} among {len(columns)} inputs are dequantized to floats"
        if 0 < format.group < size:
            return f"groups of {size} are split without loss into groups of {format.group}"
        return None

    def order_of(self, columns: range) -> Tensor | None:
        return self.order

    def read(self, *part: slice) -> Tensor:
        (rows, columns), inputs = self.ranges(part), range(self.shape[1])
        if not rows:
            return torch.empty(0, len(columns))
        each_alone = self.encoding._replace(group=gcd(self.encoding.group, len(inputs)), steps=None)
        return self._read(rows, inputs, each_alone).dequantize()[:, columns.start : columns.stop]

    def read_packed(self, *part: slice) -> Weight:
        rows, columns = self.ranges(part)
        format = self.format_of(columns)
        return self._read(rows, columns, format) if format else self.read(*part)

    def _read(self, rows: range, columns: range, format: Format) -> Quantized:
        codes = self.codes(rows)[:, columns.start : columns.stop]
        if self.order is not None:
            codes = codes.view(torch.int8).index_select(1, self.order).view(codes.dtype)
        firsts = torch.arange(columns.start, columns.stop, format.group or len(columns))
        groups = firsts // self.encoding.group
        scales = self.scales(rows).index_select(1, groups)
        offsets = -scales * self.zeros(rows).index_select(1, groups) if format.zero_points else None
        blocks = len(rows), -(-len(columns) // STEP_BLOCK), 1
        factors = torch.full(blocks, self.factor) if format.steps else None
        return Quantized(format, codes.contiguous(), scales, offsets, factors, self.order)

    def with_zeros_if_needed(self) -> "ScaledMatrix":
        """A symmetric matrix needs no offsets, though most formats store zero points for it."""
        if (self.zeros(range(self.shape[0])) == self.encoding.bias).all():
            return self
        return replace(self, encoding=self.encoding._replace(has_offsets=True, zero_points=True))

    def with_groups(self, ids: StoredTensor | None) -> "ScaledMatrix":
        """Applies `g_idx`, which has each input's group. With act-order, those are scattered."""
        if ids is None:
            return self
        ids.require_shape(self.shape[1:], self.key)
        given, usual = ids.read().long(), torch.arange(self.shape[1]) // self.encoding.group
        if given.equal(usual) or (given == -1).all():  # which marks ids that were never set
            return self
        ascending, order = given.sort(stable=True)
        if not ascending.equal(usual):
            raise StartupError(
                f"{ids.title} does not put {self.encoding.group} inputs in each group"
            )
        return replace(self, order=order.int())


@dataclass(frozen=True, kw_only=True)
class MatrixStack(StoredTensor):
    """One tensor for the matrices of all experts."""

    matrices: tuple[StoredTensor, ...]

    def expert(self, index: int) -> StoredTensor:
        return self.matrices[index]

    def read(self, *part: slice) -> Tensor:
        chosen = self.matrices[part[0]] if part else self.matrices
        return torch.stack([matrix.read(*part[1:]) for matrix in chosen])


def span_of(scales: StoredTensor, count: int, size: int, declared: tuple[int, ...]) -> int:
    """How many of `size` rows or inputs share each of `count` scales. The last may have fewer."""
    fitting = [span for span in (size, 1, *declared) if -(-size // span) == count]
    if not fitting:
        raise StartupError(
            f"{scales.title} has {count} scales for {size} values, "
            "which fits no group or block in the quantization_config"
        )
    return min(fitting, key=lambda span: size % span != 0)
