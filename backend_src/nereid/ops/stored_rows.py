"""How the ops that are written in torch or Triton store a quantized matrix: row after row."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from nereid.ops.interface import Matrix
from nereid.ops.quantized import STEP_BLOCK, Format, Quantized


@dataclass(frozen=True)
class CodedMatrix(Matrix):
    """`data` has a byte for each code, or for two of up to 4 bits: each plus 8, even inputs low.

    `scales` is [rows, groups, 1], or 2 with offsets. With steps it has each block's factors.
    """

    group_bytes: Tensor | None = field(default=None, kw_only=True)  # the steps or zero points


def blank_codes(
    outputs: int, inputs: int, format: Format, count: int, bias: Tensor | None, device: torch.device
) -> CodedMatrix:
    make, rows = partial(torch.empty, device=device), count * outputs
    if format.bits <= 4:
        data = make(rows, inputs // 2, dtype=torch.uint8)
    else:  # fp8 too, since a device without fp8 arithmetic may not be able to index that type
        data = make(rows, inputs, dtype=torch.int8)
    groups = inputs // (format.group or inputs)
    each = 1 + (format.has_offsets and not format.zero_points)
    floats = -(-inputs // STEP_BLOCK) if format.steps else groups
    has_bytes = format.steps or format.zero_points
    return CodedMatrix(
        *(data, bias, outputs, inputs),
        format=format,
        count=count,
        scales=make(rows, floats, each, dtype=getattr(torch, format.scale_type)),
        group_bytes=make(rows, groups, each, dtype=torch.int8) if has_bytes else None,
        order=make(count, inputs, dtype=torch.int32) if format.reordered else None,
    )


def fill_codes(matrix: Matrix, index: int, rows: slice, block: Quantized) -> None:
    assert isinstance(matrix, CodedMatrix) and matrix.scales is not None  # noqa: PT018
    matrix.scales[rows], group_bytes = block.compact_scales()
    if matrix.group_bytes is not None and group_bytes is not None:
        matrix.group_bytes[rows] = group_bytes.view(torch.int8)
    if matrix.order is not None and block.order is not None:
        matrix.order[index] = block.order
    if block.format.bits <= 4:
        codes = (block.codes + 8).byte()
        matrix.data[rows] = codes[:, ::2] | codes[:, 1::2] << 4
    else:
        matrix.data[rows] = block.codes.view(torch.int8)


def decode(
    matrix: CodedMatrix, pick: Callable[[Tensor], Tensor], codebook: Tensor | None
) -> Tensor:
    """The picked rows in float32, with their columns as they are stored."""
    format, codes = matrix.format, pick(matrix.data)
    assert format and matrix.scales is not None  # noqa: PT018
    if format.bits <= 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        values = codes.float() - 8 if codebook is None else codebook[codes.int()]
    else:
        values = _from_e4m3(codes) if format.is_float else codes.float()
    numbers = pick(matrix.scales).float()
    if matrix.group_bytes is not None:
        small = pick(matrix.group_bytes)
        if format.zero_points:
            numbers = torch.cat([numbers, -numbers * (small.int() & 255)], -1)
        else:
            factors = numbers.repeat_interleave(STEP_BLOCK // format.group, 1)[:, : small.shape[1]]
            numbers = factors * (_from_e4m3(small) if format.steps == "e4m3" else small)
    values = values.view(*numbers.shape[:2], matrix.inputs // numbers.shape[1])
    if format.has_offsets:
        return ((values + format.bias) * numbers[..., :1] + numbers[..., 1:]).flatten(1)
    return (values * numbers).flatten(1)


def _from_e4m3(codes: Tensor) -> Tensor:
    """Its bits, moved into a float16, are the same number over 256. Any device can do that."""
    return (codes.short() << 7 & ~0x4000).view(torch.float16).float() * 256
