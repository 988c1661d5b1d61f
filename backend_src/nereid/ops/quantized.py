"""Quantized weights on their way to a device. Each kind of ops then packs them as it likes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Format(NamedTuple):
    bits: int  # of a code, 2 to 8
    group: int  # inputs that share a scale: 16, 32, or 0 for the whole row
    has_offsets: bool = False
    wide_scales: bool = False  # scales and offsets need float32; otherwise float16 holds them
    is_float: bool = False  # the codes are float8_e4m3fn


@dataclass(frozen=True)
class Quantized:
    """weight[o, i] = codes[o, i] * scales[o, i // group] + offsets[o, i // group]"""

    format: Format
    codes: Tensor  # int8 [outputs, inputs], from -2**(bits - 1) up to but not 2**(bits - 1)
    scales: Tensor  # float32 [outputs, groups]
    offsets: Tensor | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def dequantize(self) -> Tensor:
        values = self.codes.float().view(*self.scales.shape, -1) * self.scales[..., None]
        return (values if self.offsets is None else values + self.offsets[..., None]).flatten(1)


Weight = Tensor | Quantized


def as_floats(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight


def pick_rows(weight: Weight, rows: Tensor | slice) -> Weight:
    if isinstance(weight, Tensor):
        return weight[rows]
    offsets = None if weight.offsets is None else weight.offsets[rows]
    return Quantized(weight.format, weight.codes[rows], weight.scales[rows], offsets)


def common_format(formats: list[Format | None]) -> Format | None:
    """One that holds all of these exactly. None is floats."""
    known = [each for each in formats if each]
    if len(known) < len(formats) or len({(f.is_float, f.group == 0) for f in known}) > 1:
        return None
    return Format(
        max(each.bits for each in known),
        min(each.group for each in known),
        any(each.has_offsets for each in known),
        any(each.wide_scales for each in known),
        known[0].is_float,
    )


def join_rows(parts: list[Weight], to: Format | None) -> Weight:
    """`to` is their common format, or one wider."""
    if to is None:
        return torch.cat(list(map(as_floats, parts))) if parts[1:] else as_floats(parts[0])
    codes, scales, offsets = [], [], []
    for part in parts:
        assert isinstance(part, Quantized)
        repeats = part.format.group // to.group if to.group else 1
        own = torch.zeros_like(part.scales) if part.offsets is None else part.offsets
        codes.append(part.codes)
        scales.append(part.scales.repeat_interleave(repeats, 1))
        offsets.append(own.repeat_interleave(repeats, 1))
    joined = torch.cat(offsets) if to.has_offsets else None
    return Quantized(to, torch.cat(codes), torch.cat(scales), joined)
