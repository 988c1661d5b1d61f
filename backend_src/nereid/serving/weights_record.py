"""Which weights a server has been updated to, for whichever engine it starts next.

It is a file, because any process of ours may die or be unloaded while the server lives on.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

import msgspec
from msgspec import Struct, structs

from nereid.errors import NereidError, StartupError
from nereid.processes import pid_namespace, stat_field
from nereid.serving.update_folder import PinnedCheckpoint
from nereid.settings import Settings, user_path

log = logging.getLogger(__name__)

# Set by a router for its replicas, whose owner is not the server.
RECORD_VARIABLE = "NEREID_WEIGHTS_RECORD"
# In ticks since boot. psutil's creation time moves when the clock is set.
START_TIME_FIELD = 22


class RecordedWeights(Struct):
    checkpoint: PinnedCheckpoint
    version: int


class WeightsRecord:
    def __init__(self, owner_pid: int) -> None:
        state = Path(os.getenv("XDG_STATE_HOME") or user_path("~/.local/state"))
        self.path = Path(os.getenv(RECORD_VARIABLE) or state / "nereid" / _name_for(owner_pid))
        self.lora_path = self.path.with_suffix(".loras")  # see `LoraRecord`

    @contextmanager
    def applied_to(self, settings: Settings) -> Iterator[Settings]:
        """Yields the settings with the recorded weights, whose files must not change meanwhile.

        They are checked before and after the loading.
        """
        if settings.update_dir is None or not self.path.exists():
            yield settings
            return
        entry = msgspec.json.decode(self.path.read_bytes(), type=RecordedWeights)
        _check(entry)
        yield structs.replace(
            settings, weights=entry.checkpoint.path, weights_version=entry.version
        )
        _check(entry)

    def prepare(self) -> None:
        """Checks that the record can be written, since an update must not begin otherwise."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            TemporaryFile(dir=self.path.parent).close()
        except OSError as cause:
            raise NereidError(
                f"cannot record an update ({cause.strerror}); set the server's XDG_STATE_HOME to "
                "a folder that it may write"
            ) from None
        # Removes the records of servers that ended without a chance to remove their own.
        for other in self.path.parent.glob(f"{_scope()}-*"):
            if f"{other.stem}.json" != _name_for(int(other.name.split("-")[-2])):
                other.unlink(missing_ok=True)

    def save(self, checkpoint: PinnedCheckpoint, version: int) -> None:
        write_atomically(self.path, msgspec.json.encode(RecordedWeights(checkpoint, version)))
        log.info("now serving --weights %s --weights-version %d", checkpoint.path, version)

    def remove(self) -> None:
        for path in (self.path, self.lora_path):
            with suppress(OSError):
                path.unlink()


def write_atomically(path: Path, data: bytes) -> None:
    unfinished = path.with_suffix(".new")
    unfinished.write_bytes(data)
    unfinished.replace(path)


def _check(entry: RecordedWeights) -> None:
    if not entry.checkpoint.is_unchanged:
        raise StartupError(
            f"the files of weights version {entry.version}, {entry.checkpoint.path}, have changed "
            "or gone. Start the server again, with --weights and a new --weights-version"
        )


def _scope() -> str:
    """Names this boot and pid namespace, because hosts and containers may share a home."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"weights-{boot}-{pid_namespace()}"


def _name_for(pid: int) -> str:
    started = 0
    with suppress(FileNotFoundError, ProcessLookupError):
        started = stat_field(pid, START_TIME_FIELD)
    return f"{_scope()}-{pid}-{started}.json"
