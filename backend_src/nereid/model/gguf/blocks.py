"""Unpacks ggml's quantized blocks into codes, scales and offsets."""

from collections.abc import Callable
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from nereid.ops.quantized import Format, Quantized

Bytes = NDArray[Any]  # uint8 [blocks, bytes]
Floats = NDArray[Any]  # float32
Parts = tuple[Bytes, Floats] | tuple[Bytes, Floats, Floats]  # codes wrap around to signed ones

_FP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_DOUBLED_FP4 = (2 * np.r_[_FP4_MAGNITUDES, -_FP4_MAGNITUDES]).astype(np.int8).view(np.uint8)


def unpack(rows: Bytes, kind: str) -> Quantized:
    format, split = QUANTIZED[kind]
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    codes, *factors = split(rows.reshape(-1, block_bytes))
    parts: list[Any] = [codes.view(np.int8), *factors]
    return Quantized(format, *(torch.from_numpy(part.reshape(len(rows), -1)) for part in parts))


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Each run of bytes gives the lowest field of all its bytes, then the next, and so on."""
    if run == 1 and bits == 1:
        return np.unpackbits(data, axis=1, bitorder="little")
    runs = data.reshape(len(data), -1, run)
    fields: list[Bytes] = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, 2).reshape(len(data), -1)


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].copy().view(np.float16).astype(np.float32)


def _q4_0(b: Bytes) -> Parts:
    return _fields(b[:, 2:], 4, 16) - 8, _half(b, 0)


def _q4_1(b: Bytes) -> Parts:
    return _centered(_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))


def _q5_0(b: Bytes) -> Parts:
    return (_fields(b[:, 6:], 4, 16) | _fields(b[:, 2:6], 1, 1) << 4) - 16, _half(b, 0)


def _q5_1(b: Bytes) -> Parts:
    return _fields(b[:, 8:], 4, 16) | _fields(b[:, 4:8], 1, 1) << 4, _half(b, 0), _half(b, 2)


def _q8_0(b: Bytes) -> Parts:
    return b[:, 2:].copy(), _half(b, 0)


def _iq4_nl(b: Bytes) -> Parts:
    levels = np.array(gguf.quants.IQ4_NL.kvalues, np.int8).view(np.uint8)
    return levels[_fields(b[:, 2:], 4, 16)], _half(b, 0)


def _mxfp4(b: Bytes) -> Parts:
    """A 4-bit float times 2 ** (exponent - 127). Doubling the float makes it an integer code."""
    halved_scales = np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128)
    return _DOUBLED_FP4[_fields(b[:, 1:], 4, 16)], halved_scales


def _q2_k(b: Bytes) -> Parts:
    steps = b[:, :16]
    return _fields(b[:, 16:80], 2, 32), _half(b, 80) * (steps & 15), -_half(b, 82) * (steps >> 4)


def _q3_k(b: Bytes) -> Parts:
    steps = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4) - 32
    codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
    return codes - 4, _half(b, 108) * steps.view(np.int8)


def _q4_k(b: Bytes) -> Parts:
    return _centered(_fields(b[:, 16:], 4, 32), *_k_factors(b))


def _q5_k(b: Bytes) -> Parts:
    return _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4, *_k_factors(b)


def _q6_k(b: Bytes) -> Parts:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return codes - 32, _half(b, 208) * b[:, 192:208].view(np.int8)


def _k_factors(b: Bytes) -> tuple[Floats, Floats]:
    steps, minima = gguf.quants.Q4_K.get_scale_min(b[:, 4:16])
    return _half(b, 0) * steps, -_half(b, 2) * minima


def _centered(codes: Bytes, scales: Floats, offsets: Floats) -> Parts:
    """Makes 4-bit codes signed. The new offset is exact unless its two terms are far apart."""
    return codes - 8, scales, offsets + 8 * scales


# Q5_1, Q2_K and Q5_K keep their unsigned codes, which take one more bit as signed ones.
QUANTIZED: dict[str, tuple[Format, Callable[[Bytes], Parts]]] = {
    "Q8_0": (Format(8, 32), _q8_0),
    "Q5_0": (Format(5, 32), _q5_0),
    "Q5_1": (Format(6, 32, has_offsets=True), _q5_1),
    "Q4_0": (Format(4, 32), _q4_0),
    "Q4_1": (Format(4, 32, has_offsets=True, wide_scales=True), _q4_1),
    "IQ4_NL": (Format(8, 32), _iq4_nl),
    "MXFP4": (Format(5, 32, wide_scales=True), _mxfp4),
    "Q2_K": (Format(3, 16, has_offsets=True, wide_scales=True), _q2_k),
    "Q3_K": (Format(3, 16, wide_scales=True), _q3_k),
    "Q4_K": (Format(4, 32, has_offsets=True, wide_scales=True), _q4_k),
    "Q5_K": (Format(6, 32, has_offsets=True, wide_scales=True), _q5_k),
    "Q6_K": (Format(6, 16, wide_scales=True), _q6_k),
}
