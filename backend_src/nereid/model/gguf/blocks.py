"""Unpacks ggml's quantized blocks into codes, scales and offsets."""

from collections.abc import Callable
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from nereid.model.gguf import lattices
from nereid.model.gguf.fields import Bytes, Floats, UnpackedBlocks, fields, half, stepped
from nereid.ops.quantized import DOUBLED_FP4, MXFP4, STEP_BLOCK, Format, Quantized

IQ4_LEVELS = tuple(gguf.quants.IQ4_NL.kvalues)


def unpack(rows: Bytes, kind: str) -> Quantized:
    format, split = QUANTIZED[kind]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    parts = split(rows.reshape(-1, block_bytes))

    def by_row(values: NDArray[Any], *rest: int) -> torch.Tensor:
        return torch.from_numpy(values.reshape(len(rows), -1, *rest))

    factors = None if parts.factors is None else by_row(parts.factors, 1 + format.has_offsets)
    if factors is not None and block_values < STEP_BLOCK:  # such a type's factors are all the same
        factors = factors[:, :: STEP_BLOCK // block_values]
    return Quantized(
        format,
        by_row((parts.codes - np.uint8(format.bias)).view(np.int8)),
        by_row(parts.scales),
        None if parts.offsets is None else by_row(parts.offsets),
        factors,
    )


def _with_minima(codes: Bytes, b: Bytes, at: int, steps: Bytes, minima: Bytes) -> UnpackedBlocks:
    """Unpacks a K-quant whose factors for steps and for minima are two float16 at byte `at`."""
    factor, minimum = half(b, at), -half(b, at + 2)
    return UnpackedBlocks(codes, factor * steps, minimum * minima, np.hstack([factor, minimum]))


def _q4_0(b: Bytes) -> UnpackedBlocks:
    return UnpackedBlocks(fields(b[:, 2:], 4, 16), half(b, 0))


def _q4_1(b: Bytes) -> UnpackedBlocks:
    return UnpackedBlocks(fields(b[:, 4:], 4, 16), half(b, 0), half(b, 2))


def _q5_0(b: Bytes) -> UnpackedBlocks:
    return UnpackedBlocks(fields(b[:, 6:], 4, 16) | fields(b[:, 2:6], 1, 1) << 4, half(b, 0))


def _q5_1(b: Bytes) -> UnpackedBlocks:
    codes = fields(b[:, 8:], 4, 16) | fields(b[:, 4:8], 1, 1) << 4
    return UnpackedBlocks(codes, half(b, 0), half(b, 2))


def _q8_0(b: Bytes) -> UnpackedBlocks:
    return UnpackedBlocks(b[:, 2:] ^ 128, half(b, 0))


def _mxfp4(b: Bytes) -> UnpackedBlocks:
    """A 4-bit float times 2 ** (exponent - 127)."""
    halved_scales = np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128)
    return UnpackedBlocks(fields(b[:, 1:], 4, 16), halved_scales)


def _q2_k(b: Bytes) -> UnpackedBlocks:
    return _with_minima(fields(b[:, 16:80], 2, 32), b, 80, b[:, :16] & 15, b[:, :16] >> 4)


def _q3_k(b: Bytes) -> UnpackedBlocks:
    steps = (fields(b[:, 96:104], 4, 8) | fields(b[:, 104:108], 2, 4) << 4) - 32
    codes = fields(b[:, 32:96], 2, 32) | fields(b[:, :32], 1, 32) << 2
    return stepped(codes, half(b, 108), steps.view(np.int8))


def _q4_k(b: Bytes) -> UnpackedBlocks:
    return _with_minima(fields(b[:, 16:], 4, 32), b, 0, *gguf.quants.Q4_K.get_scale_min(b[:, 4:16]))


def _q5_k(b: Bytes) -> UnpackedBlocks:
    codes = fields(b[:, 48:], 4, 32) | fields(b[:, 16:48], 1, 32) << 4
    return _with_minima(codes, b, 0, *gguf.quants.Q4_K.get_scale_min(b[:, 4:16]))


def _q6_k(b: Bytes) -> UnpackedBlocks:
    codes = fields(b[:, :128], 4, 64) | fields(b[:, 128:192], 2, 32) << 4
    return stepped(codes, half(b, 208), b[:, 192:208].view(np.int8))


def _iq4_xs(b: Bytes) -> UnpackedBlocks:
    steps = (fields(b[:, 4:8], 4, 1) | fields(b[:, 2:4], 2, 1) << 4) - 32
    return stepped(fields(b[:, 8:], 4, 16), half(b, 0), steps.view(np.int8))


def _nvfp4(b: Bytes) -> UnpackedBlocks:
    """A 4-bit float times an unsigned e4m3."""
    halved_scales = gguf.quants.NVFP4.ue4m3_to_fp32(b[:, :4]).astype(np.float32)
    factors = np.full((len(b), 1), 0.5, np.float32)
    return UnpackedBlocks(fields(b[:, 4:], 4, 8), halved_scales, factors=factors)


def _ternary(digits: Bytes, scale: Floats) -> UnpackedBlocks:
    """A value is its digit less 1. Negating both makes room for the digit 3."""
    return UnpackedBlocks(np.uint8(3) - digits, -scale)


def _tq1_0(b: Bytes) -> UnpackedBlocks:
    """A byte is a fraction of 256, and holds its first digits in base 3."""
    runs = (b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4)
    fractions = np.hstack([run * np.uint8(3**n) for run, count in runs for n in range(count)])
    return _ternary((fractions.astype(np.uint16) * 3 >> 8).astype(np.uint8), half(b, 52))


def _tq2_0(b: Bytes) -> UnpackedBlocks:
    return _ternary(fields(b[:, :64], 2, 32), half(b, 64))


QUANTIZED: dict[str, tuple[Format, Callable[[Bytes], UnpackedBlocks]]] = {
    "Q8_0": (Format(8, 32), _q8_0),
    "Q5_0": (Format(5, 32), _q5_0),
    "Q5_1": (Format(5, 32, has_offsets=True), _q5_1),
    "Q4_0": (Format(4, 32), _q4_0),
    "Q4_1": (Format(4, 32, has_offsets=True), _q4_1),
    "IQ4_NL": (Format(4, 32, levels=IQ4_LEVELS), _q4_0),
    "MXFP4": (MXFP4, _mxfp4),
    "Q2_K": (Format(2, 16, has_offsets=True, steps="int8"), _q2_k),
    "Q3_K": (Format(3, 16, steps="int8"), _q3_k),
    "Q4_K": (Format(4, 32, has_offsets=True, steps="int8"), _q4_k),
    "Q5_K": (Format(5, 32, has_offsets=True, steps="int8"), _q5_k),
    "Q6_K": (Format(6, 16, steps="int8"), _q6_k),
    "IQ4_XS": (Format(4, 32, levels=IQ4_LEVELS, steps="int8"), _iq4_xs),
    "IQ3_S": (lattices.IQ3_S, lattices.iq3_s),
    "IQ3_XXS": (lattices.IQ3_XXS, lattices.iq3_xxs),
    "IQ2_S": (lattices.IQ2, lattices.iq2_s),
    "IQ2_XS": (lattices.IQ2, lattices.iq2_xs),
    "IQ2_XXS": (lattices.IQ2._replace(group=32), lattices.iq2_xxs),
    "IQ1_M": (lattices.IQ1_M, lattices.iq1_m),
    "IQ1_S": (lattices.IQ1_S, lattices.iq1_s),
    "TQ2_0": (Format(2, 256), _tq2_0),
    "TQ1_0": (Format(2, 256), _tq1_0),
    "NVFP4": (Format(4, 16, levels=DOUBLED_FP4, steps="e4m3"), _nvfp4),
}


def widening(kind: str) -> str | None:
    """Gives a note for the log, if a type takes clearly more memory than it does in the file."""
    if kind == "Q2_K":
        return "Q2_K's 4-bit scales are widened without loss to bytes"
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    bits = QUANTIZED[kind][0].bits
    return (
        f"{kind} is widened without loss to {bits}-bit codes" if bits > 8 * size / values else None
    )
