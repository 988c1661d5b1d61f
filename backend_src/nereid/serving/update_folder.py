"""Finds a checkpoint in `--update-dir`, or an adapter in `--lora-dir`.

A client can reach nothing outside that folder.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from nereid.errors import InvalidRequest
from nereid.settings import user_path

INDEX_FILES = "*.index.json"
# The files that must stay unchanged. A trainer may well delete its optimizer's state later.
WEIGHT_FILES = ["*.safetensors", "*.gguf", "pytorch_model*.bin", INDEX_FILES]


class PinnedCheckpoint(Struct, frozen=True):
    """A checkpoint's path, and its files' sizes and times from when it was chosen."""

    path: str
    stamps: dict[str, tuple[int, int, int]]

    @property
    def is_unchanged(self) -> bool:
        with suppress(OSError, ValueError):
            return _stamps(Path(self.path)) == self.stamps
        return False


class UpdateFolder:
    def __init__(
        self, path: str, flag: str = "--update-dir", input_name: str = "checkpoint"
    ) -> None:
        """Errors call the folder by its `flag`, and begin with the tensor's `input_name`."""
        self._given, self._flag, self._input_name = user_path(path), flag, input_name

    def find(self, name: str) -> PinnedCheckpoint:
        if not self._given.is_dir():
            raise InvalidRequest(f"the server's {self._flag} is not a folder")
        try:
            path = self._locate(name)
            folder = path if path.is_dir() else path.parent
            # The config beside a single file is read too.
            read = sorted(folder.iterdir()) if path.is_dir() else [folder / "config.json"]
            self._confine(read, folder)
            # Only now may an index be read. It can name any path.
            self._confine(_weight_files(path), folder)
            return PinnedCheckpoint(str(path), _stamps(path))
        except OSError as cause:
            file = Path(cause.filename or name).name
            raise InvalidRequest(
                f"{self._input_name}: cannot read {file}: {cause.strerror}"
            ) from None
        except ValueError as cause:
            raise InvalidRequest(f"{self._input_name}: {cause}") from None

    def relative(self, name: str) -> str:
        """The name that `find` takes, for a path that may begin with the folder's own."""
        return name.removeprefix(f"{self._given.absolute()}/")

    def redact_path(self, message: str) -> str:
        """Removes the folder's location from a message that goes to a client."""
        return message.replace(f"{_real(self._given)}/", "")

    def _locate(self, name: str) -> Path:
        path = self._given / name
        is_plain = name and not Path(name).is_absolute() and ".." not in Path(name).parts
        # Every bad name gets the same error, so that it tells nothing of what exists outside.
        steps = [self._given / parent for parent in Path(name).parents]
        if not (is_plain and all(map(self._contains, [*steps, path])) and path.exists()):
            raise ValueError(f"there is no {name!r:.200} inside {self._flag}")
        # Links are followed now, since one such as `latest` will move on. But the hub's cache
        # links to files that have no suffix to tell their format by.
        if path.is_dir() or _real(path).suffix == path.suffix:
            return _real(path)
        return _real(path.parent) / path.name

    def _confine(self, files: list[Path], folder: Path) -> None:
        for file in files:
            if not self._contains(file):
                which = file.name if file.parent == folder else "a file that its index names"
                raise ValueError(f"{which} leads out of {self._flag}")

    def _contains(self, path: Path) -> bool:
        return _real(path).is_relative_to(_real(self._given))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop, and names its target


def _weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        # One split of a GGUF file stands for all of them.
        return sorted(x for x in path.parent.iterdir() if _unsplit(x) == _unsplit(path))
    files = {file for pattern in WEIGHT_FILES for file in path.glob(pattern)}
    for index in filter(Path.is_file, path.glob(INDEX_FILES)):
        try:
            files |= {path / name for name in json.loads(index.read_bytes())["weight_map"].values()}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ValueError(f"{index.name} is not a valid index") from None
    return sorted(files)


def _unsplit(file: Path) -> str:
    return re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "", file.name)


def _stamps(path: Path) -> dict[str, tuple[int, int, int]]:
    found = {str(file): file.stat() for file in _weight_files(path)}
    return {name: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found.items()}
