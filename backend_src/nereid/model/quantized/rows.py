"""Matrices with a row of codes for each output: compressed-tensors', and FP8 checkpoints'.

The codes' type tells the kind: int8 and float8 are a code each, int32 holds packed integers, and
uint8 two 4-bit floats. A scale is for the tensor, a row, a group of a row's inputs, or a block.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

import torch
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.quantized.bit_fields import signed, unpack_fields, word_count, words_of
from nereid.model.quantized.matrix import MatrixStack, ScaledMatrix, span_of
from nereid.model.quantized.scheme import Scheme
from nereid.model.weights.stored import StoredTensor
from nereid.ops.quantized import DOUBLED_FP4, MXFP4, Format

SCALE_TYPES: dict[torch.dtype, Literal["float16", "bfloat16", "float32"]] = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
}
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # such a scale is 2 ** (byte - 127)
NVFP4 = Format(4, 16, scale_type="float32", levels=DOUBLED_FP4, steps="e4m3")


@dataclass(frozen=True, kw_only=True)
class RowMatrix(ScaledMatrix):
    packed: StoredTensor
    block_scales: StoredTensor
    zero_points: StoredTensor | None = None
    height: int = 1  # rows that share a scale

    def codes(self, rows: range) -> Tensor:
        codes, bits = self.packed.read(slice(rows.start, rows.stop)), self.encoding.bits
        if codes.dtype in (torch.int8, torch.float8_e4m3fn):
            return codes
        return signed(unpack_fields(codes, bits)[:, : self.shape[1]], bits)

    def scales(self, rows: range) -> Tensor:
        return scale_values(self._for_rows(self.block_scales, rows)) * self.factor

    def zeros(self, rows: range) -> Tensor:
        stored, bits = self.zero_points, self.encoding.bits
        if stored is None:
            return super().zeros(rows)
        if not _are_packed(stored, self.block_scales):
            return self._for_rows(stored, rows) + float(self.encoding.bias)
        words, wanted = words_of(rows, bits)
        return unpack_fields(stored.read(words).T, bits)[:, wanted].T

    def _for_rows(self, stored: StoredTensor, rows: range) -> Tensor:
        blocks = torch.arange(rows.start, rows.stop) // self.height
        first, last = int(blocks[0]), int(blocks[-1])
        values = stored.read(slice(first, last + 1)) if stored.shape else stored.read()
        values = values.reshape(last + 1 - first, -1)
        is_exponent = stored is self.block_scales and stored.dtype in EXPONENTS
        return (values.view(torch.uint8) if is_exponent else values.float())[blocks - first]


def scale_values(scales: Tensor) -> Tensor:
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales


def row_matrix(key: str, parts: Mapping[str, StoredTensor], scheme: Scheme) -> StoredTensor:
    """Makes a matrix of a weight's tensors, which are keyed by the endings of their names."""
    packed = parts.get("_packed") or parts[""]
    scales = parts.get("_scale_inv") or parts["_scale"]  # both multiply, whatever their names
    packed.require_type(torch.int8, torch.float8_e4m3fn, torch.int32, torch.uint8)
    if len(packed.shape) == 3:
        return _stack(key, packed, parts, scheme)
    for stored in (packed, scales):
        if len(stored.shape) > 2 or not all(stored.shape) or len(packed.shape) < 2:
            raise StartupError(f"{stored.title} is not a matrix")
    if packed.dtype == torch.uint8:
        inputs, (encoding, factor) = 2 * packed.shape[1], _fp4_encoding(scales, parts)
    else:
        scales.require_type(*SCALE_TYPES, *EXPONENTS)
        (inputs, bits), factor = _width(packed, parts, scheme), 1.0
        scale_type, is_float = SCALE_TYPES.get(scales.dtype), packed.dtype.is_floating_point
        encoding = Format(bits, 0, scale_type=scale_type or "bfloat16", is_float=is_float)
    down, across = (*scales.shape, 1, 1)[:2]
    if encoding.group:
        scales.require_shape((packed.shape[0], -(-inputs // encoding.group)), packed.key)
    matrix = RowMatrix(
        packed.path,
        key,
        (packed.shape[0], inputs),
        extent=packed.extent,
        encoding=encoding._replace(
            group=encoding.group or span_of(scales, across, inputs, scheme.spans)
        ),
        factor=factor,
        packed=packed,
        block_scales=scales,
        height=span_of(scales, down, packed.shape[0], scheme.spans),
    )
    return _with_zero_points(matrix, parts.get("_zero_point")).with_groups(parts.get("_g_idx"))


def _stack(
    key: str, packed: StoredTensor, parts: Mapping[str, StoredTensor], scheme: Scheme
) -> StoredTensor:
    count = packed.shape[0]
    shared = {name for name, part in parts.items() if name == "_shape" or prod(part.shape) == 1}
    for name in parts.keys() - shared:
        parts[name].require_shape((count, *parts[name].shape[1:]), packed.key)
    each = (
        {name: part if name in shared else part.sliced(index) for name, part in parts.items()}
        for index in range(count)
    )
    matrices = tuple(row_matrix(key, own, scheme) for own in each)
    shape = count, *matrices[0].shape
    return MatrixStack(packed.path, key, shape, extent=packed.extent, matrices=matrices)


def _fp4_encoding(scales: StoredTensor, parts: Mapping[str, StoredTensor]) -> tuple[Format, float]:
    """Gives the format, and every scale's factor, which is halved as the codebook is doubled."""
    scales.require_type(torch.float8_e4m3fn, *EXPONENTS)
    if scales.dtype in EXPONENTS:
        return MXFP4, 0.5
    divisor = parts["_global_scale"]
    if prod(divisor.shape) != 1:
        divisor.require_shape((1,), scales.key)
    return NVFP4, float(0.5 / divisor.read().float())


def _width(
    packed: StoredTensor, parts: Mapping[str, StoredTensor], scheme: Scheme
) -> tuple[int, int]:
    """Gives the count of inputs, and the bits of a code."""
    if packed.dtype != torch.int32:
        return packed.shape[1], 8
    inputs = int(parts["_shape"].read().flatten()[-1])
    for bits in scheme.bits:
        if 2 <= bits <= 8 and word_count(inputs, bits) == packed.shape[1]:
            return inputs, bits
    raise StartupError(
        f"{packed.title} has {packed.shape[1]} words for {inputs} inputs, "
        "which fits no num_bits in the quantization_config"
    )


def _with_zero_points(matrix: RowMatrix, zeros: StoredTensor | None) -> ScaledMatrix:
    if zeros is None:
        return matrix
    encoding, scales = matrix.encoding, matrix.block_scales
    if encoding.is_float or encoding.levels:
        if zeros.read().float().any():
            raise StartupError(f"{zeros.title} is not 0, as float codes need")
        return matrix
    packed_shape = word_count(matrix.shape[0], encoding.bits), *scales.shape[1:]
    zeros.require_shape(packed_shape if _are_packed(zeros, scales) else scales.shape, scales.key)
    return replace(matrix, zero_points=zeros).with_zeros_if_needed()


def _are_packed(zeros: StoredTensor, scales: StoredTensor) -> bool:
    """Whether zero points are packed along the outputs. Older files have a number for each."""
    return zeros.dtype == torch.int32 and zeros.shape != scales.shape
