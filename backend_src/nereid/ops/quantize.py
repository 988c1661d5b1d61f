"""Rounds float weights to `--quantize`'s formats."""

from typing import Literal

import torch
from torch import Tensor

from nereid.ops.quantized import Format, Quantized

Precision = Literal["int8", "int4", "fp8"]

# Narrow codes try these places for a group's extreme value, as multiples of the lowest code.
_REACHES = (1, 0.9, 0.95, 1.05)


def format_for(precision: Precision, inputs: int) -> Format:
    """Gives a precision's format. A width that int4's groups do not divide gets int8."""
    if precision == "int4" and inputs % 16 == 0:
        return Format(4, 16 if inputs % 32 else 32)
    return Format(8, 0, scale_type="float32", is_float=precision == "fp8")


def quantize(weight: Tensor, to: Format) -> Quantized:
    """Rounds a weight. Each row's result depends on that row alone, so it may come in blocks."""
    groups = weight.float().reshape(len(weight), -1, to.group or weight.shape[1])
    top = torch.finfo(torch.float8_e4m3fn).max if to.is_float else 2 ** (to.bits - 1) - 1
    lowest = -top if to.bits == 8 else -top - 1
    scales = groups.abs().amax(2) / top if to.bits == 8 else _fitted_scales(groups, lowest, top)
    scales = scales.to(getattr(torch, to.scale_type)).float()
    codes = (groups / scales[..., None]).nan_to_num_(0).clamp_(lowest, top).flatten(1)
    return Quantized(
        to, codes.to(torch.float8_e4m3fn) if to.is_float else codes.round_().char(), scales
    )


def _fitted_scales(groups: Tensor, lowest: float, top: float) -> Tensor:
    """Finds the scales with the least squared error, where a value counts by its own square.

    Counting all alike clips the large ones, which matter most. A scale's sign puts the spare
    negative code on the side of the extreme.
    """
    low, high = groups.amin(2), groups.amax(2)
    extremes = torch.where(high > -low, high, low)
    units = (groups / extremes[..., None]).nan_to_num_(0)
    weights = units.square()
    best, best_gains = torch.zeros_like(low), torch.zeros_like(low)
    codes, weighted = torch.empty_like(units), torch.empty_like(units)
    for reach in _REACHES:
        torch.mul(units, lowest * reach, out=codes).round_().clamp_(lowest, top)
        torch.mul(codes, weights, out=weighted)
        squares = codes.mul_(weighted).sum(2)
        overlaps = weighted.mul_(units).sum(2)
        fitted = overlaps / squares
        gains = fitted * overlaps
        best, best_gains = torch.where(gains > best_gains, fitted, best), gains.fmax(best_gains)
    return best * extremes
