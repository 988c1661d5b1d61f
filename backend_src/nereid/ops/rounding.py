"""Rounds activations, keys and values to 8 bits, in plain torch. Weights are in quantize.py."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nereid.ops.interface import Matrix

INPUT_GROUP = 32
FP8_MOST = torch.finfo(torch.float8_e4m3fn).max


def through_int8(x: Tensor) -> Tensor:
    """Rounds to int8 and back, with a scale for each group of inputs."""
    width = x.shape[-1]
    groups = torch.unflatten(F.pad(x.float(), (0, -width % INPUT_GROUP)), -1, (-1, INPUT_GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / scales).round() * scales).flatten(-2)[..., :width].to(x.dtype)


def to_bytes(heads: Tensor) -> Tensor:
    """Each head's codes, then the logarithm of a bound on its values, in eighths of an octave."""
    heads = heads.float()
    bounds = (heads.abs().amax(-1, keepdim=True).log2() * 8).ceil().clamp(-128, 127)
    codes = (heads / _byte_scales(bounds)).round().clamp(-127, 127)
    return torch.cat([codes, bounds], -1).to(torch.int8)


def from_bytes(heads: Tensor) -> Tensor:
    return heads[..., :-1] * _byte_scales(heads[..., -1:])


def _byte_scales(bounds: Tensor) -> Tensor:
    return (bounds.float() / 8).exp2() / 127


def fp8_product(x: Tensor, matrix: Matrix) -> Tensor:
    """Multiplies in fp8. Scales are applied afterwards, as not every device can take them."""
    assert matrix.scales is not None
    scales = x.abs().amax(1, keepdim=True).float().clamp(min=1e-30) / FP8_MOST
    codes = (x / scales).clamp(-FP8_MOST, FP8_MOST).to(torch.float8_e4m3fn)
    one = scales.new_ones(())
    weights = matrix.data.view(torch.float8_e4m3fn)
    product = torch._scaled_mm(codes, weights.T, one, one, out_dtype=torch.float32)
    product = product * scales * matrix.scales[:, 0, 0]
    return (product if matrix.bias is None else product + matrix.bias).to(x.dtype)
