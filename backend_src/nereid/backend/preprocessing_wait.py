"""Tells `generator` how long a request with a deadline spent in `preprocessing`.

Only the token ids pass between the two, and users keep copies of the ensemble's config. So the time
goes through a small table in a file, found by a hash of the request. A lost entry only means that
the deadline starts at `generator`, as it does without `nereid serve`.
"""

import os
import struct
import time
from contextlib import suppress

from nereid.serving.variables import WAITS_VARIABLE

ENTRY = struct.Struct("qdd")  # the hash, when it was written, and the seconds spent
SLOTS = 4096
LEAST_WAIT_SECONDS = 0.05
# An older entry is from a caller that never went on to `generator`.
ENTRY_SECONDS = 2


def note_wait(ids: list[int], deadline_ms: int, seconds: float) -> None:
    if seconds >= LEAST_WAIT_SECONDS:
        key = hash((deadline_ms, *ids))
        _swap(key, ENTRY.pack(key, time.monotonic(), seconds))


def take_wait(ids: list[int], deadline_ms: int) -> float:
    key = hash((deadline_ms, *ids))
    owner, written, seconds = ENTRY.unpack(_swap(key, bytes(ENTRY.size)))
    return float(seconds) if owner == key and time.monotonic() - written < ENTRY_SECONDS else 0


def _swap(key: int, entry: bytes) -> bytes:
    """Writes the entry into the key's slot, and returns what the slot held."""
    held, place = b"", key % SLOTS * ENTRY.size
    if path := os.getenv(WAITS_VARIABLE):
        with suppress(OSError), os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600)) as table:
            held = os.pread(table.fileno(), ENTRY.size, place)
            os.pwrite(table.fileno(), entry, place)
    return held.ljust(ENTRY.size, b"\0")
