"""Refuses what the server has no room for, before it costs a call to Triton.

The counts are those of all the gateway's workers together.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from nereid.gateway.api_error import ApiError
from nereid.gateway.workers import SharedCounts, Workers
from nereid.options import MAX_PRIORITY

MAX_HELD_BYTES = 256 << 20


class QueueLimit:
    """Counts the requests that are open in Triton, and refuses one that its queue would refuse."""

    def __init__(self, workers: Workers) -> None:
        self._taken = SharedCounts(workers, 2 * MAX_PRIORITY + 1)  # the most urgent first

    @contextmanager
    def admitting(self, priority: int, capacity: int) -> Iterator[None]:
        rank = MAX_PRIORITY + max(-MAX_PRIORITY, min(priority, MAX_PRIORITY))
        # Less urgent ones do not count, since the engine lets this one take their place.
        if self._taken.total(rank) >= capacity:
            message = f"the queue is full: {capacity} requests are running or waiting"
            raise ApiError(message, 429, "overloaded")
        self._taken.add(rank, 1)
        try:
            yield
        finally:
            self._taken.add(rank, -1)


class BodyBudget:
    """Bounds the bytes in the bodies of all open requests."""

    def __init__(self, max_body_bytes: int, workers: Workers) -> None:
        self._limit, self._held = max(MAX_HELD_BYTES, max_body_bytes), SharedCounts(workers, 1)

    def take(self, size: int) -> None:
        if self._held.total() + size > self._limit:
            message = f"the bodies of open requests hold {self._limit} bytes, the limit"
            raise ApiError(message, 429, "overloaded")
        self._held.add(0, size)

    def give_back(self, size: int) -> None:
        self._held.add(0, -size)
