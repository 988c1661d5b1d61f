"""Tells `generator` how long a request with a deadline spent in `preprocessing`.

Only the token ids pass between the two, and users keep copies of the ensemble's config. So the time
goes through a small table in shared memory, found by a hash of the request. A lost entry only means
that the deadline starts at `generator`.
"""

import struct
import time
from mmap import mmap

ENTRY = struct.Struct("qdd")  # the hash, when it was written, and the seconds spent
LEAST_WAIT_SECONDS = 0.05
# An older entry is from a caller that never went on to `generator`.
ENTRY_SECONDS = 2


def note_wait(table: mmap, ids: list[int], deadline_ms: int, seconds: float) -> None:
    if seconds >= LEAST_WAIT_SECONDS:
        key = hash((deadline_ms, *ids))
        ENTRY.pack_into(table, _place(table, key), key, time.monotonic(), seconds)


def take_wait(table: mmap, ids: list[int], deadline_ms: int) -> float:
    key = hash((deadline_ms, *ids))
    owner, written, seconds = ENTRY.unpack_from(table, place := _place(table, key))
    if owner != key or time.monotonic() - written >= ENTRY_SECONDS:
        return 0
    ENTRY.pack_into(table, place, 0, 0, 0)
    return float(seconds)


def _place(table: mmap, key: int) -> int:
    return key % (len(table) // ENTRY.size) * ENTRY.size
