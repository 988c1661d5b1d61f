"""Reads the fields that ggml's quantized blocks are made of."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[Any]  # uint8 [blocks, bytes]
Floats = NDArray[Any]  # float32


class UnpackedBlocks(NamedTuple):
    """The codes and scales of each block, with the meanings that they have in `Quantized`."""

    codes: Bytes  # unsigned
    scales: Floats
    offsets: Floats | None = None
    factors: Floats | None = None


def fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Each run of bytes gives the lowest field of all its bytes, then the next, and so on."""
    if run == 1 and bits == 1:
        return np.unpackbits(data, axis=1, bitorder="little")
    runs = data.reshape(len(data), -1, run)
    found: list[Bytes] = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(found, 2).reshape(len(data), -1)


def half(blocks: Bytes, at: int) -> Floats:
    return blocks[:, at : at + 2].copy().view(np.float16).astype(np.float32)


def stepped(codes: Bytes, factor: Floats, steps: NDArray[Any]) -> UnpackedBlocks:
    return UnpackedBlocks(codes, factor * steps, factors=factor)
