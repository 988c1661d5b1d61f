"""Packs weights into strips of 16 outputs, as csrc/product.h, codes.h and matrix.h describe."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nereid.ops.cpu.calls import STRIP
from nereid.ops.quantized import Format, Quantized

CHUNK = 32
SHORTS = Format(16, 0, wide_scales=True)
SHORT_SEGMENT = 256


def lines_of(inputs: int, format: Format | None, dtype: torch.dtype) -> int:
    """How many lines of sixteen 32-bit words a strip has."""
    if format is None:
        return (inputs + inputs % 2) * dtype.itemsize // 4
    chunks = -(-inputs // CHUNK)
    groups = chunks * CHUNK // format.group if format.group else 1
    numbers = groups * (1 + format.has_offsets)
    return chunks * format.bits + (numbers if format.wide_scales else -(-numbers // 2))


def pack_floats(strips: Tensor, block: Tensor, dtype: torch.dtype) -> None:
    words = _padded(block.to(dtype), 2).view(torch.int32)
    strips.copy_(_as_strips(words))


def as_shorts(block: Tensor) -> Quantized:
    """A row's scale is a power of two, so a bfloat16 not far below its peers stays exact."""
    segments = F.pad(block.float(), (0, -block.shape[1] % SHORT_SEGMENT))
    segments = segments.view(len(block), -1, SHORT_SEGMENT)
    # Each bound leaves room for rounding.
    least = torch.maximum(block.abs().amax(1).float() / 32767, segments.norm(dim=2).amax(1) / 65500)
    scales = least.clamp_(min=2**-100).log2_().ceil_().exp2_()[:, None]
    return Quantized(SHORTS, (block / scales).round_().short(), scales)


def pack_codes(strips: Tensor, block: Quantized) -> None:
    format, codes = block.format, _padded(block.codes, CHUNK)
    if format.bits == 16:
        # Many times faster than transposing each two by two.
        fours, codes = codes.view(-1, 4), codes.clone()
        codes.view(-1, 4)[:, 1], codes.view(-1, 4)[:, 2] = fours[:, 2], fours[:, 1]
    words = codes.view(torch.int32) if format.bits >= 8 else _planes(codes, format.bits)
    strips[:, -words.shape[1] :] = _as_strips(words)

    parts = [block.scales] if block.offsets is None else [block.scales, block.offsets]
    numbers = _as_strips(_padded(torch.stack(parts, -1).flatten(1), 1))
    kind = torch.float32 if format.wide_scales else torch.float16
    room = strips[:, : -words.shape[1]].view(kind).view(len(strips), -1, STRIP)
    room[:, : numbers.shape[1]] = numbers
    room[:, numbers.shape[1] :] = 0


def _padded(block: Tensor, column_unit: int) -> Tensor:
    padding = 0, -block.shape[1] % column_unit, 0, -len(block) % STRIP
    is_ready = not any(padding) and block.storage_offset() % 4 == 0
    return (block if is_ready else F.pad(block, padding)).contiguous()


def _as_strips(rows: Tensor) -> Tensor:
    return rows.view(len(rows) // STRIP, STRIP, -1).transpose(1, 2)


def _planes(codes: Tensor, bits: int) -> Tensor:
    """Each chunk's eight words of bytes become `bits` words."""
    words = codes.numpy().view(np.uint32).reshape(-1, 8)
    packed = np.zeros((len(words), bits), np.uint32)
    done = 0
    for width in (each for each in (4, 2, 1) if bits & each):
        mask, fields = np.uint32((2**width - 1) * 0x01010101), 8 // width
        for line in range(8):
            part = words[:, line] >> np.uint32(bits - done - width) & mask
            packed[:, done + line // fields] |= part << np.uint32(8 - (line % fields + 1) * width)
        done += width
    return torch.from_numpy(packed.view(np.int32)).view(len(codes), -1)
