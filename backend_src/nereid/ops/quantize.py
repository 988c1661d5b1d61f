"""Rounds float weights to `--quantize`'s formats."""

from typing import Literal

import torch
from torch import Tensor

from nereid.ops.quantized import Format, Quantized

Precision = Literal["int8", "int4", "fp8"]


def format_for(precision: Precision, inputs: int) -> Format:
    if precision == "int4" and inputs % 32 == 0:
        return Format(4, 32)
    return Format(8, 0, wide_scales=True, is_float=precision == "fp8")


def quantize(weight: Tensor, to: Format) -> Quantized:
    """Each row's result depends on that row alone, so a weight may be taken in blocks."""
    groups = weight.float().reshape(len(weight), -1, to.group or weight.shape[1])
    top = torch.finfo(torch.float8_e4m3fn).max if to.is_float else 2 ** (to.bits - 1) - 1
    scales = groups.abs().amax(2) / top
    scales = scales if to.wide_scales else scales.half().float()
    codes = (groups / scales[..., None]).nan_to_num(0).clamp(-top, top).flatten(1)
    return Quantized(
        to, codes.to(torch.float8_e4m3fn) if to.is_float else codes.round().char(), scales
    )
