"""Repacked weights on disk.

A rank's file, KEY.weights, holds its buffers end to end, then a little-endian CRC-32 of the key and
those bytes. The key is a SHA-256 of the checkpoint's files' identities and times, the rank, each
matrix's format, and the versions of the code.
"""

import hashlib
import logging
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch
from torch import Tensor

from nereid.model.extents import FileStamps
from nereid.model.shard import Shard
from nereid.model.spec import DecoderSpec
from nereid.model.weights.fill import WeightBuffers
from nereid.model.weights.plan import LoadPlan
from nereid.model.weights.stored import Weights
from nereid.progress import Progress
from nereid.settings import user_path

log = logging.getLogger(__name__)

# Fewer rounded or unpacked values than this take too little time to be worth a file.
FEWEST_CACHED_VALUES = 50_000_000
MOST_BYTES = 64 << 30
CHUNK_BYTES = 1 << 21
CHECKSUM_BYTES = 4
ABANDONED_SECONDS = 3600
OURS = "[0-9a-f]" * 64  # the folder may hold other people's files


def cache_folder(setting: str, plan: LoadPlan, weights: Weights) -> Path | None:
    """Where `--weight-cache` keeps these weights, if it does. They must be unclaimed."""
    rounded = sum(item.values for item in plan.matrices.values() if item.placement.format)
    if setting == "off" or (setting == "auto" and rounded < FEWEST_CACHED_VALUES):
        return None
    if any(stored.extent is None for stored in weights.unclaimed()):
        # It was read when it was opened, and the file there now may be another.
        log.warning("not caching the weights: that needs safetensors or GGUF, not a pickle")
        return None
    usual = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "nereid", "weights")
    return usual if setting == "auto" else Path(setting)


class CacheEntry:
    """The file that holds one rank's repacked weights, named by a hash of what made them."""

    def __init__(self, folder: Path, shaped_by: object, buffers: list[Tensor]) -> None:
        """The repr of `shaped_by` must have all, besides code, that the buffers depend on."""
        layout = [(buffer.dtype, buffer.shape) for buffer in buffers]
        self._key = hashlib.sha256(repr((shaped_by, layout, _code())).encode()).hexdigest()
        self._folder, self._buffers = user_path(str(folder)), buffers
        self._path = self._folder / f"{self._key}.weights"
        self._size = sum(buffer.nbytes for buffer in buffers) + CHECKSUM_BYTES

    @classmethod
    def of(
        cls,
        folder: Path,
        files: FileStamps,
        read_as: object,
        spec: DecoderSpec,
        shard: Shard,
        buffers: WeightBuffers,
    ) -> "CacheEntry":
        # The config says how tensors are cut and ordered.
        config = replace(spec, context_length=0)
        shaped_by = files.marks, read_as, config, shard.rank, shard.count, buffers.layout()
        return cls(folder, shaped_by, buffers.buffers())

    def read(self) -> bool:
        """Fills the buffers from the entry's file, and says whether that succeeded."""
        if not os.path.isfile(self._path):  # noqa: PTH113 (it never raises)
            return False
        try:
            self._read()
        except (OSError, ValueError) as cause:
            log.warning("not using the cached weights in %s: %s", self._path, cause)
            for buffer in self._buffers:
                buffer.zero_()  # `fill` may pass over padding
            return False
        with suppress(OSError):
            os.utime(self._path)
        log.info("read the repacked weights from %s", self._path)
        return True

    def write(self, ranks: int) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._make_room(max(MOST_BYTES, 2 * ranks * self._size))
            self._write()
        except OSError as cause:
            log.warning("cannot cache the weights in %s: %s", self._folder, cause.strerror or cause)

    def _read(self) -> None:
        checksum = zlib.crc32(self._key.encode())
        with self._path.open("rb") as file:
            if os.fstat(file.fileno()).st_size != self._size:
                raise ValueError("its size is wrong")
            for chunk in self._chunks("Loading"):
                values = torch.empty_like(chunk, device="cpu")
                file.readinto(data := _bytes_of(values))
                checksum = zlib.crc32(data, checksum)
                chunk.copy_(values)
            if file.read() != checksum.to_bytes(CHECKSUM_BYTES, "little"):
                raise ValueError("its checksum is wrong")

    def _write(self) -> None:
        # No fsync: what a power cut leaves fails the checksum.
        checksum = zlib.crc32(self._key.encode())
        with NamedTemporaryFile(
            dir=self._folder, prefix=f"{self._key}.", suffix=".partial", delete=False
        ) as file:
            try:
                for chunk in self._chunks("Caching"):
                    file.write(data := _bytes_of(chunk.cpu()))
                    checksum = zlib.crc32(data, checksum)
                file.write(checksum.to_bytes(CHECKSUM_BYTES, "little"))
                file.flush()
                Path(file.name).replace(self._path)
            finally:
                Path(file.name).unlink(missing_ok=True)

    def _chunks(self, title: str) -> Iterator[Tensor]:
        with Progress(None, title, self._size, unit="B", unit_scale=True) as bar:
            for buffer in self._buffers:
                for chunk in torch.split(buffer.view(-1), CHUNK_BYTES // buffer.itemsize):
                    yield chunk
                    bar.update(chunk.nbytes)

    def _make_room(self, most: int) -> None:
        for used, _, path in self._listed(f"{OURS}.*.partial"):
            if used < time.time() - ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
        entries = self._listed(f"{OURS}.weights")
        held = sum(size for _, size, _ in entries)
        room = min(most, (held + shutil.disk_usage(self._folder).free) // 2) - self._size
        if room < 0:
            raise OSError("they would take over half of the free space")
        for _, size, path in entries:
            if held > room:
                path.unlink(missing_ok=True)
                held -= size

    def _listed(self, pattern: str) -> list[tuple[float, int, Path]]:
        """Gives each matching file's last use and size, oldest first."""
        found = []
        for path in self._folder.glob(pattern):
            with suppress(FileNotFoundError):  # another process was quicker
                status = path.stat()
                found.append((status.st_mtime, status.st_size, path))
        return sorted(found)


def _bytes_of(values: Tensor) -> memoryview:
    return values.view(torch.uint8).numpy().data


@cache
def _code() -> list[str]:
    """Identifies all code that reads, rounds or packs a weight, for the key of an entry."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(path for name in ("model", "ops") for path in (package / name).rglob("*")):
        if path.suffix in (".py", ".so"):
            digest.update(path.read_bytes())
    return [digest.hexdigest(), torch.__version__, *map(version, ["gguf", "transformers"])]
