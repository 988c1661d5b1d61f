"""Keeps a request's chunks in order over the instances of `postprocessing`, and finds any gap.

Triton gives each chunk to whichever instance is free. So they share a table with the number of each
request's next chunk, and one that is early waits. A stream with a gap never ends as a success.
"""

import fcntl
import hashlib
import mmap
import os
import struct
import time

from nereid.errors import NereidError
from nereid.memory_file import open_memory_file

ENTRY = struct.Struct("16sqd")  # a hash of the request's id, its state, and when that was written
KEY_BYTES = 16
# A state is the number of the next chunk, or one of these.
SENDING, BROKEN = -1, -2
# A request that a fault ends sends no last chunk, so its entry stays. Open ones keep sending, so a
# new request takes its bucket's stalest entry.
BUCKET_BYTES = 16 * ENTRY.size
SPARE_BUCKETS = 4096
# A chunk that no instance has taken up within this time is lost.
PATIENCE_SECONDS = 5
POLL_SECONDS = 0.0001


class ChunkOrder:
    def __init__(self, max_requests: int, shared_path: str | None = None) -> None:
        """Without the path of a file to share, this must be the only instance."""
        self._patience = PATIENCE_SECONDS if shared_path else 0
        self._buckets = max_requests + SPARE_BUCKETS
        self._file = (
            os.open(shared_path, os.O_RDWR | os.O_CREAT, 0o600)
            if shared_path
            else open_memory_file("chunk_order")
        )
        os.posix_fallocate(self._file, 0, self._buckets * BUCKET_BYTES)
        self._table = mmap.mmap(self._file, 0)

    def await_turn(self, request_id: str, number: int) -> int:
        """Waits until this chunk is next, and returns the request's entry for `end_turn`.

        Raises at a gap, and for every chunk after it.
        """
        key = hashlib.blake2b(request_id.encode(), digest_size=KEY_BYTES).digest()
        entry, since = self._entry_of(key), time.monotonic()
        while (found := ENTRY.unpack_from(self._table, entry))[1] != number:
            _, state, written = found
            since = time.monotonic() if state == SENDING else max(since, written)
            is_overdue = state != SENDING and time.monotonic() - since >= self._patience
            if state == BROKEN or is_overdue:
                self._write(entry, BROKEN)
                raise NereidError("a part of the reply was lost inside the server")
            time.sleep(POLL_SECONDS)
        self._write(entry, SENDING)
        return entry

    def end_turn(self, entry: int, next_number: int | None) -> None:
        """`next_number` is None after a request's last chunk, and BROKEN if one was not sent."""
        if next_number is None:
            self._table[entry : entry + ENTRY.size] = bytes(ENTRY.size)
        else:
            self._write(entry, next_number)

    def _write(self, entry: int, state: int) -> None:
        # Not `pack_into`, which first writes zeros that another instance might read.
        self._table[entry + KEY_BYTES : entry + ENTRY.size] = struct.pack(
            "qd", state, time.monotonic()
        )

    def _entry_of(self, key: bytes) -> int:
        start = int.from_bytes(key) % self._buckets * BUCKET_BYTES
        bucket = range(start, start + BUCKET_BYTES, ENTRY.size)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            if (entry := self._table.find(key, bucket.start, bucket.stop)) < 0:
                entry = min(bucket, key=lambda at: ENTRY.unpack_from(self._table, at)[2])
                self._table[entry : entry + ENTRY.size] = ENTRY.pack(key, 0, time.monotonic())
            return entry
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)
