"""Quantized weights on their way to a device. Each kind of ops then packs them as it likes.

Every file format is mapped onto this one encoding: codes, and a scale for each group of inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import gcd
from typing import Literal, NamedTuple

import torch
from torch import Tensor

STEP_BLOCK = 256  # inputs whose groups' steps share a factor


class Format(NamedTuple):
    """How a quantized matrix is encoded."""

    bits: int  # of a code, 2 to 8
    group: int  # inputs that share a scale: 16, a multiple of 32, or 0 for the whole row
    has_offsets: bool = False
    # Holds each scale and offset exactly or, with `steps`, each factor.
    scale_type: Literal["float16", "bfloat16", "float32"] = "float16"
    is_float: bool = False  # the codes are float8_e4m3fn
    levels: tuple[int, ...] = ()  # a codebook: the signed bytes that the 16 codes stand for
    # Two ways in which scales and offsets take less room. Ops may also keep them as floats.
    steps: Literal["int8", "e4m3"] | None = None  # each is such a byte, times its block's factor
    zero_points: bool = False  # each offset is minus its scale, times an unsigned byte
    reordered: bool = False  # the weight has an `order`

    @property
    def bias(self) -> int:
        """The number that makes a code unsigned when it is added."""
        return 1 << self.bits - 1

    def with_float_scales(self) -> "Format":
        is_compact = self.steps or self.zero_points
        return (
            self._replace(scale_type="float32", steps=None, zero_points=False)
            if is_compact
            else self
        )


# E2M1 floats, doubled to make them integers.
DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
MXFP4 = Format(4, 32, scale_type="bfloat16", levels=DOUBLED_FP4)


@dataclass(frozen=True)
class Quantized:
    """A weight is its code's value, times its group's scale.

    With offsets it is (code + bias) * scale + offset: the offset is the weight of the lowest code.
    """

    format: Format
    codes: Tensor  # int8 [outputs, inputs], from -bias up to but not bias
    scales: Tensor  # float32 [outputs, groups]
    offsets: Tensor | None = None
    factors: Tensor | None = None  # with steps: float32 [outputs, blocks, 1, or 2 with offsets]
    order: Tensor | None = None  # int32 [inputs]: the input that each column of codes multiplies

    def __len__(self) -> int:
        return len(self.codes)

    def values(self) -> Tensor:
        """The codes, or what the codebook has for them."""
        levels = self.format.levels
        if not levels:
            return self.codes
        return torch.tensor(levels, dtype=torch.int8)[self.codes.int() + self.format.bias]

    def dequantize(self) -> Tensor:
        values = self.values().float().view(*self.scales.shape, -1)
        if self.offsets is None:
            values = values * self.scales[..., None]
        else:
            values = (values + self.format.bias) * self.scales[..., None] + self.offsets[..., None]
        return (
            values.flatten(1) if self.order is None else values.flatten(1)[:, self.order.argsort()]
        )

    def compact_scales(self) -> tuple[Tensor, Tensor | None]:
        """The floats that are kept of scales and offsets, and the steps or zero points as bytes."""
        format, scales, offsets = self.format, self.scales[..., None], self.offsets
        if format.zero_points and offsets is not None:
            return scales, (-offsets[..., None] / scales).nan_to_num_(0).round_().byte()
        numbers = scales if offsets is None else torch.cat([scales, offsets[..., None]], -1)
        if not format.steps:
            return numbers, None
        assert self.factors is not None
        factors = self.factors.repeat_interleave(STEP_BLOCK // format.group, 1)
        steps = (numbers / factors[:, : scales.shape[1]]).nan_to_num_(0)
        small = steps.round_().char() if format.steps == "int8" else steps.to(torch.float8_e4m3fn)
        return self.factors, small.view(torch.uint8)

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        parts = self.codes, self.scales, self.offsets, self.factors
        codes, scales, offsets, factors = (None if each is None else change(each) for each in parts)
        assert codes is not None and scales is not None  # noqa: PT018
        return Quantized(self.format, codes, scales, offsets, factors, self.order)

    def pick_groups(self, groups: Tensor) -> "Quantized":
        """Keeps the columns of these groups, in this order, in the format of `picked_format`."""
        format = picked_format(self.format, groups)
        codes = self.codes.view(len(self), -1, format.group)[:, groups].flatten(1)
        offsets = None if self.offsets is None else self.offsets[:, groups]
        factors = None
        if format.steps and self.factors is not None:
            count = STEP_BLOCK // format.group
            factors = self.factors[:, groups[::count] // count]
        return Quantized(format, codes, self.scales[:, groups], offsets, factors)

    def widened(self, to: Format) -> "Quantized":
        """Converts without loss to a format that `common_format` gave for it."""
        own = self.format
        if to == own:
            return self
        repeats = (own.group or self.codes.shape[1]) // to.group if to.group else 1
        codes, offsets = self.codes if to.levels else self.values(), self.offsets
        if own.has_offsets:
            codes = codes + (own.bias - to.bias)
        elif to.has_offsets:
            offsets = -to.bias * self.scales
        offsets = None if offsets is None else offsets.repeat_interleave(repeats, 1)
        scales = self.scales.repeat_interleave(repeats, 1)
        return replace(self, format=to, codes=codes, scales=scales, offsets=offsets, factors=None)


Weight = Tensor | Quantized


def as_floats(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight


def pick_rows(weight: Weight, rows: Tensor | slice) -> Weight:
    return weight[rows] if isinstance(weight, Tensor) else weight.map_rows(lambda each: each[rows])


def picked_format(format: Format, groups: Tensor) -> Format:
    """Gives the format of chosen groups. Steps become floats unless their blocks stay whole."""
    if not format.steps:
        return format
    count = STEP_BLOCK // format.group
    blocks = groups // count
    is_whole = blocks.equal(blocks[::count].repeat_interleave(count)[: len(groups)])
    return format if is_whole else format.with_float_scales()


def common_format(formats: list[Format | None]) -> Format | None:
    """Gives a format that holds all of these exactly, where None stands for floats."""
    if len(set(formats)) == 1:
        return formats[0]
    known = [each.with_float_scales() for each in formats if each]
    kinds = {(each.is_float, each.group == 0) for each in known}
    if len(known) < len(formats) or len(kinds) > 1 or any(each.reordered for each in known):
        return None
    scale_types = {each.scale_type for each in known}
    has_offsets = any(each.has_offsets for each in known)
    return Format(
        max(8 if each.levels else each.bits for each in known),
        gcd(*(each.group for each in known)),
        has_offsets,
        scale_types.pop() if len(scale_types) == 1 and not has_offsets else "float32",
        known[0].is_float,
    )


def join_rows(parts: list[Weight], to: Format | None) -> Weight:
    """Stacks weights in `to`, their common format. Reordered ones must have the same order."""
    if to is None:
        return torch.cat(list(map(as_floats, parts))) if parts[1:] else as_floats(parts[0])
    wide = [part.widened(to) for part in parts if isinstance(part, Quantized)]
    assert len(wide) == len(parts)
    if not wide[1:]:
        return wide[0]
    joined = {
        name: torch.cat([getattr(part, name) for part in wide])
        for name in ("codes", "scales", "offsets", "factors")
        if getattr(wide[0], name) is not None
    }
    return replace(wide[0], **joined)  # type: ignore[arg-type]
