"""One version of a named LoRA adapter. Its weights stay in its files until a slot needs them."""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

FILES = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]


class LoraAdapter(Struct, frozen=True):
    name: str
    path: str
    # A hash of its name and its files' places, sizes and times. Slots and the prefix cache go by
    # this, because the name alone may later stand for other weights.
    version: bytes

    @classmethod
    def of(cls, name: str, folder: Path) -> "LoraAdapter":
        """The adapter in this folder, with the version that its files have now."""
        path = folder.resolve()
        return cls(name, str(path), _version(name, path))

    @property
    def is_unchanged(self) -> bool:
        return _version(self.name, Path(self.path)) == self.version


class LoraUsage(Struct, frozen=True):
    """The names of the adapters that have requests in the batch, and in the queue."""

    running: frozenset[str] = frozenset()
    waiting: frozenset[str] = frozenset()
    slots: int = 0


def _version(name: str, folder: Path) -> bytes:
    stamps: list[object] = [name, bytes(folder)]
    for file_name in FILES:
        with suppress(OSError):
            file = (folder / file_name).stat()
            stamps += file_name, file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns
    return hashlib.blake2b(msgspec.msgpack.encode(stamps), digest_size=16).digest()
