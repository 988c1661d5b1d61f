"""Tells whether a checkpoint's files are still the ones that they were."""

from pathlib import Path

from nereid.errors import StartupError
from nereid.model.weights import Weights


class Identity:
    def __init__(self, weights: Weights) -> None:
        paths = sorted({stored.path for stored in weights.unclaimed()})
        self.marks = {path.absolute(): _mark(path) for path in paths}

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
