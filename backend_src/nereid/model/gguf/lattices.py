"""Unpacks ggml's IQ1, IQ2 and IQ3 blocks, whose indices each choose four or eight values at once.

The kernels look up one value at a time, so each value becomes a code of its own.
"""

from functools import cache
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from nereid.model.gguf.fields import Bytes, Floats, UnpackedBlocks, fields, half, stepped
from nereid.ops.quantized import Format


def _codebook(kind: str) -> tuple[int, ...]:
    """A code is a magnitude's number, plus 8 if it is negative."""
    magnitudes = [*getattr(gguf.quants, kind).grid_map, *[0] * 8][:8]
    return (*magnitudes, *(-each for each in magnitudes))


# Each factor is a fraction of the file's float16, which only float32 always holds.
IQ2 = Format(4, 16, scale_type="float32", levels=_codebook("IQ2_XXS"), steps="int8")
IQ3_XXS = IQ2._replace(group=32, levels=_codebook("IQ3_XXS"))
IQ3_S = Format(4, 32, levels=_codebook("IQ3_S"), steps="int8")
IQ1_S = Format(2, 32, has_offsets=True, scale_type="float32", steps="int8")
# In eighths: -1, 0 and 1, each an eighth more, or from the code 8 on an eighth less.
IQ1_M = IQ2._replace(levels=(-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0))

# For each byte of signs, eight bytes that are 8 where a value is negative.
_BYTES = np.arange(256, dtype=np.uint8)[:, None]
_SIGNS = (np.unpackbits(_BYTES, axis=1, bitorder="little") << 3).view(np.uint64)[:, 0]
# Where only seven signs are stored, the eighth makes the count of negative values even.
_EVEN_SIGNS = _SIGNS[np.frombuffer(gguf.quants.IQ2_XXS.ksigns, np.uint8)]


@cache
def _grid(kind: str) -> NDArray[Any]:
    """Gives each point of a type's grid as one integer, whose bytes index its magnitudes."""
    owner = getattr(gguf.quants, kind)
    owner.init_grid()
    points = np.searchsorted(owner.grid_map, owner.grid.reshape(owner.grid_shape))
    return _words(np.asarray(points, np.uint8), owner.grid_shape[1]).reshape(-1)


def _codes(kind: str, indices: NDArray[Any], signs: NDArray[Any]) -> Bytes:
    points = _grid(kind).take(indices).reshape(len(indices), -1)
    codes: Bytes = points.view(np.uint8) | signs.reshape(len(signs), -1).view(np.uint8)
    return codes


def _words(data: Bytes, size: int) -> NDArray[Any]:
    return np.ascontiguousarray(data).view(f"u{size}")


def _bit_fields(words: NDArray[Any], bits: int, count: int) -> NDArray[Any]:
    shifts = np.arange(count, dtype=words.dtype) * bits
    found: NDArray[Any] = words[..., None] >> shifts & (1 << bits) - 1
    return found.reshape(len(words), -1)


def _odd_steps(codes: Bytes, factor: Floats, steps: NDArray[Any]) -> UnpackedBlocks:
    return stepped(codes, factor, (2 * steps + 1).astype(np.float32))


def _with_packed_signs(
    kind: str, indices: Bytes, words: NDArray[Any], factor: Floats
) -> UnpackedBlocks:
    """A group's word has four times seven signs, and then its step."""
    signs = _EVEN_SIGNS.take(_bit_fields(words, 7, 4))
    return _odd_steps(_codes(kind, indices, signs), factor, words >> 28)


def iq2_xxs(b: Bytes) -> UnpackedBlocks:
    indices, words = b[:, 2:].reshape(-1, 8, 8)[..., :4], _words(b[:, 2:], 4)[:, 1::2]
    return _with_packed_signs("IQ2_XXS", indices, words, half(b, 0) / 8)


def iq2_xs(b: Bytes) -> UnpackedBlocks:
    words = _words(b[:, 2:66], 2)
    codes = _codes("IQ2_XS", words & 511, _EVEN_SIGNS.take(words >> 9))
    return _odd_steps(codes, half(b, 0) / 8, fields(b[:, 66:], 4, 1))


def iq2_s(b: Bytes) -> UnpackedBlocks:
    indices = b[:, 2:34] | fields(b[:, 66:74], 2, 1).astype(np.uint16) << 8
    codes = _codes("IQ2_S", indices, _SIGNS.take(b[:, 34:66]))
    return _odd_steps(codes, half(b, 0) / 8, fields(b[:, 74:], 4, 1))


def iq3_xxs(b: Bytes) -> UnpackedBlocks:
    return _with_packed_signs("IQ3_XXS", b[:, 2:66], _words(b[:, 66:], 4), half(b, 0) / 4)


def iq3_s(b: Bytes) -> UnpackedBlocks:
    indices = b[:, 2:66] | fields(b[:, 66:74], 1, 1).astype(np.uint16) << 8
    codes = _codes("IQ3_S", indices, _SIGNS.take(b[:, 74:106]))
    return _odd_steps(codes, half(b, 0), fields(b[:, 106:], 4, 1))


def iq1_s(b: Bytes) -> UnpackedBlocks:
    """A value is -1, 0 or 1, and an eighth more or, in a group with its top bit set, less.

    Such a group is stored negated, so that every offset is -7/8 of its scale.
    """
    words, factor = _words(b[:, 34:], 2), half(b, 0)
    points = _grid("IQ1_S").take(b[:, 2:34] | _bit_fields(words, 3, 4) << 8).view(np.uint8)
    points, is_less = points.reshape(len(b), 8, 32), words >= 0x8000
    codes = np.where(is_less[..., None], np.uint8(2) - points, points)
    steps = (np.where(is_less, -1, 1) * (2 * (words >> 12 & 7) + 1)).astype(np.float32)
    factors = np.hstack([factor, factor * np.float32(-7 / 8)])
    return UnpackedBlocks(codes, factor * steps, factors[:, 1:] * steps, factors)


def iq1_m(b: Bytes) -> UnpackedBlocks:
    """The factor is a float16 whose four nibbles are at the tops of the words of steps."""
    nibbles, words = fields(b[:, 32:48], 4, 1), _words(b[:, 48:], 2)
    indices = b[:, :32] | (nibbles & 7).astype(np.uint16) << 8
    codes = _codes("IQ1_M", indices, _SIGNS.take((nibbles >> 3) * np.uint8(255)))
    places = words >> 12 << np.arange(0, 16, 4, dtype=np.uint16)
    factor = half(places.sum(1, np.uint16, keepdims=True).view(np.uint8), 0)
    return _odd_steps(codes, factor / 8, _bit_fields(words, 3, 4))
