"""Unpacks codes that lie end to end in little-endian words, lowest bits first."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

RUN = 32  # this many codes of any width fill whole 32-bit words


def unpack_fields(words: Tensor, bits: int) -> Tensor:
    """Each row's unsigned codes, as bytes. A last run that is not full gives extra ones."""
    data = np.ascontiguousarray(words.numpy()).reshape(-1).view(np.uint8).reshape(len(words), -1)
    source: NDArray[Any]
    if 8 % bits == 0:
        source, count = data, 8 // bits
    else:
        # Each `bits` bytes hold eight codes, and are padded to a 64-bit number.
        runs = np.pad(data, ((0, 0), (0, -data.shape[1] % bits))).reshape(len(data), -1, bits)
        source, count = np.pad(runs, ((0, 0), (0, 0), (0, 8 - bits))).view(np.uint64)[..., 0], 8
    codes, number = np.empty((*source.shape, count), np.uint8), source.dtype.type
    for place in range(count):
        codes[..., place] = source >> number(place * bits) & number((1 << bits) - 1)
    return torch.from_numpy(codes).flatten(1)


def words_of(wanted: range, bits: int) -> tuple[slice, slice]:
    """The words that hold these codes, and where the codes are once those are unpacked."""
    first, skipped = divmod(wanted.start, RUN)
    words = slice(first * bits, -(-wanted.stop // RUN) * bits)
    return words, slice(skipped, skipped + len(wanted))


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def signed(codes: Tensor, bits: int) -> Tensor:
    """Makes unsigned codes signed, by subtracting half of their range."""
    return (codes - (1 << bits - 1)).view(torch.int8)
