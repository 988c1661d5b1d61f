"""A file that lives in memory, and needs no folder that can be written to."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def open_memory_file(name: str) -> int:
    """Returns a descriptor. A Python built for an old glibc, as conda's, lacks os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
