"""Unpacks ggml's quantized blocks into codes, scales and offsets."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from nereid.ops.quantized import Format, Quantized

Bytes = NDArray[Any]  # uint8 [blocks, bytes]
Floats = NDArray[Any]  # float32


class Parts(NamedTuple):
    """Of each block, as in `Quantized`."""

    codes: Bytes  # unsigned
    scales: Floats
    offsets: Floats | None = None
    factors: Floats | None = None


# E2M1 floats, doubled to make them integers.
DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
IQ4_LEVELS = tuple(gguf.quants.IQ4_NL.kvalues)


def unpack(rows: Bytes, kind: str) -> Quantized:
    format, split = QUANTIZED[kind]
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    parts = split(rows.reshape(-1, block_bytes))

    def by_row(values: NDArray[Any], *rest: int) -> torch.Tensor:
        return torch.from_numpy(values.reshape(len(rows), -1, *rest))

    return Quantized(
        format,
        by_row((parts.codes - np.uint8(format.bias)).view(np.int8)),
        by_row(parts.scales),
        None if parts.offsets is None else by_row(parts.offsets),
        None if parts.factors is None else by_row(parts.factors, 1 + format.has_offsets),
    )


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Each run of bytes gives the lowest field of all its bytes, then the next, and so on."""
    if run == 1 and bits == 1:
        return np.unpackbits(data, axis=1, bitorder="little")
    runs = data.reshape(len(data), -1, run)
    fields: list[Bytes] = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, 2).reshape(len(data), -1)


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].copy().view(np.float16).astype(np.float32)


def _stepped(codes: Bytes, factor: Floats, steps: NDArray[Any]) -> Parts:
    return Parts(codes, factor * steps, factors=factor)


def _with_minima(codes: Bytes, b: Bytes, at: int, steps: Bytes, minima: Bytes) -> Parts:
    """The two factors are at byte `at`."""
    factor, minimum = _half(b, at), -_half(b, at + 2)
    return Parts(codes, factor * steps, minimum * minima, np.hstack([factor, minimum]))


def _q4_0(b: Bytes) -> Parts:
    return Parts(_fields(b[:, 2:], 4, 16), _half(b, 0))


def _q4_1(b: Bytes) -> Parts:
    return Parts(_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))


def _q5_0(b: Bytes) -> Parts:
    return Parts(_fields(b[:, 6:], 4, 16) | _fields(b[:, 2:6], 1, 1) << 4, _half(b, 0))


def _q5_1(b: Bytes) -> Parts:
    codes = _fields(b[:, 8:], 4, 16) | _fields(b[:, 4:8], 1, 1) << 4
    return Parts(codes, _half(b, 0), _half(b, 2))


def _q8_0(b: Bytes) -> Parts:
    return Parts(b[:, 2:] ^ 128, _half(b, 0))


def _mxfp4(b: Bytes) -> Parts:
    """A 4-bit float times 2 ** (exponent - 127)."""
    halved_scales = np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128)
    return Parts(_fields(b[:, 1:], 4, 16), halved_scales)


def _q2_k(b: Bytes) -> Parts:
    return _with_minima(_fields(b[:, 16:80], 2, 32), b, 80, b[:, :16] & 15, b[:, :16] >> 4)


def _q3_k(b: Bytes) -> Parts:
    steps = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4) - 32
    codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
    return _stepped(codes, _half(b, 108), steps.view(np.int8))


def _q4_k(b: Bytes) -> Parts:
    return _with_minima(
        _fields(b[:, 16:], 4, 32), b, 0, *gguf.quants.Q4_K.get_scale_min(b[:, 4:16])
    )


def _q5_k(b: Bytes) -> Parts:
    codes = _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4
    return _with_minima(codes, b, 0, *gguf.quants.Q4_K.get_scale_min(b[:, 4:16]))


def _q6_k(b: Bytes) -> Parts:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return _stepped(codes, _half(b, 208), b[:, 192:208].view(np.int8))


QUANTIZED: dict[str, tuple[Format, Callable[[Bytes], Parts]]] = {
    "Q8_0": (Format(8, 32), _q8_0),
    "Q5_0": (Format(5, 32), _q5_0),
    "Q5_1": (Format(5, 32, has_offsets=True), _q5_1),
    "Q4_0": (Format(4, 32), _q4_0),
    "Q4_1": (Format(4, 32, has_offsets=True), _q4_1),
    "IQ4_NL": (Format(4, 32, levels=IQ4_LEVELS), _q4_0),
    "MXFP4": (Format(4, 32, scale_type="bfloat16", levels=DOUBLED_FP4), _mxfp4),
    "Q2_K": (Format(2, 16, has_offsets=True, steps="int8"), _q2_k),
    "Q3_K": (Format(3, 16, steps="int8"), _q3_k),
    "Q4_K": (Format(4, 32, has_offsets=True, steps="int8"), _q4_k),
    "Q5_K": (Format(5, 32, has_offsets=True, steps="int8"), _q5_k),
    "Q6_K": (Format(6, 16, steps="int8"), _q6_k),
}
