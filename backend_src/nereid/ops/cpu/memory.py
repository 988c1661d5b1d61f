"""Long-lived tensors on huge pages, which stream faster because they miss the TLB less."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

BLOCK_BYTES = 64 << 20
CACHE_LINE = 64


class Arena:
    """Packs tensors into large blocks. Memory is committed as it is first written."""

    def __init__(self) -> None:
        self._unused = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._unused):
            block = mmap.mmap(-1, max(size, BLOCK_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(OSError):  # a kernel without huge pages
                block.madvise(mmap.MADV_HUGEPAGE)
            self._unused = torch.frombuffer(block, dtype=torch.uint8)
        taken, self._unused = self._unused[:size], self._unused[size + -size % CACHE_LINE :]
        return taken.view(dtype).view(shape)
