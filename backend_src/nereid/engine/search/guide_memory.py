"""Bounds the memory that the compiled guides of open requests take together.

Each request has its own, even of the same guide. A copy of an llguidance matcher shares the lexer,
so one request's slow mask or error would be the others' too.
"""

import threading

from nereid.engine.search.guide_trials import MAX_MEMORY_BYTES
from nereid.errors import Cancelled, Overloaded

# An ordinary schema is below this. Such guides are bounded only by the queue's length.
LARGE_BYTES = 1 << 20
BYTES_PER_BATCH_SLOT = 6 << 20  # a guide for 128 tools takes about 5 MiB


class GuideMemory:
    """Any thread may use it."""

    def __init__(self, batch_size: int) -> None:
        self._limit = max(batch_size * BYTES_PER_BATCH_SLOT, 2 * MAX_MEMORY_BYTES)
        self._sizes: dict[str, int] = {}  # by request id
        self._lock = threading.RLock()

    def held_bytes(self, above: int = 0) -> int:
        with self._lock:
            return sum(size for size in self._sizes.values() if size > above)

    def open(self, request_id: str) -> None:
        with self._lock:
            self._sizes[request_id] = 0

    def reserve(self, request_id: str, size: int) -> None:
        """A large guide may take half of what is left, so that it leaves room for smaller ones."""
        with self._lock:
            if request_id not in self._sizes:
                raise Cancelled("the request ended before its guide was compiled")
            if size > LARGE_BYTES and 2 * size > self._limit - (
                held := self.held_bytes(LARGE_BYTES)
            ):
                raise Overloaded(
                    f"guided_decoding_guide: it needs {size / 2**20:.1f} MiB, and other requests' "
                    f"guides hold {held >> 20} MiB of the {self._limit >> 20} allowed"
                )
            self._sizes[request_id] = size

    def release(self, request_id: str) -> None:
        with self._lock:
            self._sizes.pop(request_id, None)
