"""Packs weights into strips of 16 outputs, as csrc/product.h, encoding.h and matrix.h describe."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nereid.ops.cpu.calls import STRIP
from nereid.ops.quantized import STEP_BLOCK, Format, Quantized

CHUNK = 32
SHORTS = Format(16, 0, scale_type="float32")
SHORT_SEGMENT = 256


def lines_of(inputs: int, format: Format | None, dtype: torch.dtype) -> int:
    """How many lines of sixteen 32-bit words a strip has."""
    if format is None:
        return (inputs + inputs % 2) * dtype.itemsize // 4
    depth = inputs + -inputs % CHUNK
    floats, groups = _header_rows(format, depth)
    header: int = floats * getattr(torch, format.scale_type).itemsize + groups
    return depth // CHUNK * format.bits + -(-header // 4)


def _header_rows(format: Format, depth: int) -> tuple[int, int]:
    """How many rows of floats a strip's header has, and how many of bytes."""
    groups, each = -(-depth // format.group) if format.group else 1, 1 + format.has_offsets
    if format.steps:
        return -(-depth // STEP_BLOCK) * each, groups * each
    return (groups, groups) if format.zero_points else (groups * each, 0)


def pack_floats(strips: Tensor, block: Tensor, dtype: torch.dtype) -> None:
    words = _padded(block.to(dtype), 2).view(torch.int32)
    strips.copy_(_as_strips(words))


def as_shorts(block: Tensor) -> Quantized:
    """Converts to int16. Scales are powers of two, so all but small bfloat16 values stay exact."""
    segments = F.pad(block.float(), (0, -block.shape[1] % SHORT_SEGMENT))
    segments = segments.view(len(block), -1, SHORT_SEGMENT)
    # Each bound leaves room for rounding.
    least = torch.maximum(block.abs().amax(1).float() / 32767, segments.norm(dim=2).amax(1) / 65500)
    scales = least.clamp_(min=2**-100).log2_().ceil_().exp2_()[:, None]
    return Quantized(SHORTS, (block / scales).round_().short(), scales)


def pack_codes(strips: Tensor, block: Quantized) -> None:
    format, codes = block.format, block.codes
    codes = _padded(codes.view(torch.int8) if format.is_float else codes, CHUNK)
    if format.bits == 16:
        # Many times faster than transposing each two by two.
        fours, codes = codes.view(-1, 4), codes.clone()
        codes.view(-1, 4)[:, 1], codes.view(-1, 4)[:, 2] = fours[:, 2], fours[:, 1]
    words = codes.view(torch.int32) if format.bits >= 8 else _planes(codes, format)
    strips[:, -words.shape[1] :] = _as_strips(words)

    header = strips[:, : -words.shape[1]].view(torch.uint8).view(len(strips), -1).zero_()
    floats, small = block.compact_scales()
    dtype, (float_rows, _) = getattr(torch, format.scale_type), _header_rows(format, codes.shape[1])
    for part, start in (floats.to(dtype), 0), (small, float_rows * STRIP * dtype.itemsize):
        if part is not None:
            rows = _as_strips(_padded(part.flatten(1), 1)).flatten(1).contiguous().view(torch.uint8)
            header[:, start : start + rows.shape[1]] = rows


def _padded(block: Tensor, column_unit: int) -> Tensor:
    padding = 0, -block.shape[1] % column_unit, 0, -len(block) % STRIP
    is_ready = not any(padding) and block.storage_offset() % 4 == 0
    return (block if is_ready else F.pad(block, padding)).contiguous()


def _as_strips(rows: Tensor) -> Tensor:
    return rows.view(len(rows) // STRIP, STRIP, -1).transpose(1, 2)


def _planes(codes: Tensor, format: Format) -> Tensor:
    """Each chunk's eight words of signed bytes become `bits` words of unsigned codes."""
    words = (codes + format.bias).numpy().view(np.uint32).reshape(-1, 8)
    packed = np.zeros((len(words), format.bits), np.uint32)
    done = 0
    for width in (each for each in (4, 2, 1) if format.bits & each):
        mask, fields = np.uint32((2**width - 1) * 0x01010101), 8 // width
        for line in range(8):
            part = words[:, line] >> np.uint32(done) & mask
            packed[:, done + line // fields] |= part << np.uint32(line % fields * width)
        done += width
    return torch.from_numpy(packed.view(np.int32)).view(len(codes), -1)
