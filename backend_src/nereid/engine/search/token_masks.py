"""Sets of tokens as bits, the form in which a grammar gives them and a device takes them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from nereid.engine.search.rows import Row

TokenMask = NDArray[np.int32]  # a bit for each token, lowest first


def first_tokens(count: int) -> TokenMask:
    bits = np.arange(-(-count // 32) * 32) < count
    return np.packbits(bits, bitorder="little").view(np.int32)


def including(mask: TokenMask, ids: Iterable[int]) -> TokenMask:
    octets = bytearray(mask.data)
    for token in ids:
        octets[token >> 3] |= 1 << (token & 7)
    return np.frombuffer(octets, np.int32)


def excluding(mask: TokenMask, ids: Iterable[int]) -> TokenMask:
    return ~including(~mask, ids)


def ban_others(scores: Row, allowed: TokenMask) -> None:
    banned = np.unpackbits(~allowed.view(np.uint8), count=len(scores), bitorder="little")
    np.putmask(scores, banned.view(np.bool_), -np.inf)
