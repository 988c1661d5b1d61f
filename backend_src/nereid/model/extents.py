"""Reads parts of a checkpoint file, leaves none of its pages mapped, and notices if it changes."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nereid.errors import StartupError

MAPPED_BYTES = 1 << 23


def stamp_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Extent:
    """Where a tensor's rows lie in a file."""

    path: Path
    stamp: tuple[int, int]  # the file's size and mtime, from before its header was read
    offset: int
    row_bytes: int

    def read(self, rows: range, columns: range | None = None) -> NDArray[np.uint8]:
        """Gives [rows, bytes]. `columns` picks bytes of each row."""
        columns = range(self.row_bytes) if columns is None else columns
        data = np.empty((len(rows), len(columns)), np.uint8)
        start = self.offset + rows.start * self.row_bytes
        with self.path.open("rb") as file:
            if len(columns) == self.row_bytes:
                file.seek(start)
                file.readinto(data.reshape(-1).data)
            elif stamp_of(os.fstat(file.fileno())) == self.stamp:
                step = max(1, MAPPED_BYTES // self.row_bytes)
                for first in range(0, len(rows), step):
                    part, at = data[first : first + step], start + first * self.row_bytes
                    mapped = np.memmap(file, np.uint8, "r", at, (len(part), self.row_bytes))
                    part[:] = mapped[:, columns.start : columns.stop]
            if stamp_of(os.fstat(file.fileno())) != self.stamp:
                raise StartupError(f"{self.path.name} changed while it was being read")
        return data


class FileStamps:
    """Remembers files as they are now, so that `check` can tell if one was replaced."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.marks = {path.absolute(): _mark(path) for path in sorted(paths)}

    def check(self) -> None:
        for path, mark in self.marks.items():
            if _mark(path) != mark:
                raise StartupError(f"{path.name} changed while it was being read")


def _mark(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    # A copy can be given another file's mtime, but not its ctime.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
