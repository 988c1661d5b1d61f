"""Refuses what the server has no room for, before it costs a call to Triton."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from nereid.gateway.api_error import ApiError

MAX_HELD_BYTES = 256 << 20


class QueuePlaces:
    """Counts this gateway's requests in the server, which would refuse a further one itself."""

    def __init__(self) -> None:
        self._taken: Counter[int] = Counter()  # by priority

    @contextmanager
    def holding_one(self, priority: int, capacity: int) -> Iterator[None]:
        # Less urgent ones do not count, since the engine lets this one take their place.
        if sum(n for other, n in self._taken.items() if other <= priority) >= capacity:
            message = f"the queue is full: {capacity} requests are running or waiting"
            raise ApiError(message, 429, "overloaded")
        self._taken[priority] += 1
        try:
            yield
        finally:
            self._taken[priority] -= 1
            if not self._taken[priority]:
                del self._taken[priority]


class BodyBudget:
    """Bounds the bytes in the bodies of all open requests."""

    def __init__(self, max_body_bytes: int) -> None:
        self._limit, self._held = max(MAX_HELD_BYTES, max_body_bytes), 0

    def take(self, size: int) -> None:
        if self._held + size > self._limit:
            message = f"the bodies of open requests hold {self._limit} bytes, the limit"
            raise ApiError(message, 429, "overloaded")
        self._held += size

    def give_back(self, size: int) -> None:
        self._held -= size
