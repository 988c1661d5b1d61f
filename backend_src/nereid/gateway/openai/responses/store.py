"""Keeps responses for `previous_response_id`, `item_reference` and a later GET."""

import fcntl
import hashlib
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np

from nereid.gateway.api_error import ApiError
from nereid.memory_file import open_memory_file

BYTES_PER_SLOT = 1024  # few entries are smaller
# Called with a size before that much is read. It may refuse, as a small request can name a lot.
Reserve = Callable[[int], None]


class ResponseStore:
    """Holds the newest responses that fit in `max_bytes`, in a ring of memory.

    It is per gateway: the workers that are forked after it is made share it, but another gateway
    does not see it, and a restart empties it. Each entry has its whole history, so that dropping an
    older one breaks no chain.
    """

    def __init__(self, max_bytes: int) -> None:
        self._size, self._slots = max_bytes, max_bytes // BYTES_PER_SLOT + 1
        self._ring = mmap.mmap(-1, max(max_bytes, 1))
        numbers = np.frombuffer(mmap.mmap(-1, 8 * (2 + 3 * self._slots)), np.int64)
        # Positions count all the bytes that were ever written, and so only grow.
        self._end, self._added = numbers[:1], numbers[1:2]
        self._keys, self._starts, self._lengths = numbers[2:].reshape(3, -1)
        self._lock = os.fdopen(open_memory_file("responses"), "wb")

    def add(self, response: dict[str, Any], input_items: list[Any]) -> None:
        entry = b"\n".join(map(msgspec.json.encode, (response, input_items)))
        if len(entry) > self._size:
            return
        with self._locked():
            start, slot = int(self._end[0]), int(self._added[0]) % self._slots
            if start % self._size + len(entry) > self._size:
                start += -start % self._size
            # In this order, a worker that dies halfway leaves no entry that is half written.
            self._end[0], self._keys[slot] = start + len(entry), 0
            self._starts[slot], self._lengths[slot] = start, len(entry)
            self._ring[self._span(slot)] = entry
            self._keys[slot] = _key(response["id"])
            self._added += 1

    def response(self, response_id: str, field: str, reserve: Reserve) -> dict[str, Any]:
        """A stored response. `field` is where the request gave its id, for the error."""
        with self._locked():
            start = self._span(self._slot_of(response_id, field)).start
            end = self._ring.find(b"\n", start)
            reserve(end - start)
            line = self._ring[start:end]
        return msgspec.json.decode(line, type=dict[str, Any])

    def history(self, response_id: str, reserve: Reserve) -> list[dict[str, Any]]:
        """All the items of a conversation, through this response's own."""
        with self._locked():
            span = self._span(self._slot_of(response_id, "previous_response_id"))
            reserve(span.stop - span.start)
            entry = self._ring[span]
        response, input_items = map(msgspec.json.decode, entry.split(b"\n"))
        return [*input_items, *response["output"]]

    def remove(self, response_id: str) -> None:
        with self._locked():
            slot = self._slot_of(response_id, "id")
            self._keys[slot] = 0
            self._ring[self._span(slot)] = bytes(int(self._lengths[slot]))

    def _slot_of(self, response_id: str, field: str) -> int:
        for slot in np.flatnonzero(self._keys == _key(response_id)):
            if self._starts[slot] >= self._end[0] - self._size:
                return int(slot)
        message = f"{field}: this gateway has not stored {response_id[:80]!r}, or has dropped it"
        is_previous = field == "previous_response_id"
        raise ApiError(message, 404, "previous_response_not_found" if is_previous else "not_found")

    def _span(self, slot: int) -> slice:
        start = int(self._starts[slot]) % self._size
        return slice(start, start + int(self._lengths[slot]))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._lock, fcntl.LOCK_EX)  # which the kernel frees if its holder dies
        try:
            yield
        finally:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)


def _key(response_id: str) -> int:
    """A hash of the id that is never 0, which marks a free slot."""
    return int.from_bytes(hashlib.sha256(response_id.encode()).digest()[:8], signed=True) | 1
