"""When requests run out of time, on the clock of `time.monotonic`."""

import heapq
import math

from nereid.errors import DeadlineExceeded

Entry = tuple[float, str, int]  # when it passes, the request, and its `deadline_ms`


class Deadlines:
    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._heap: list[Entry] = []  # may still hold requests that have ended

    @property
    def next(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def add(self, request_id: str, start: float, limit_ms: int | None) -> None:
        if limit_ms is not None:
            entry = self._entries[request_id] = (start + limit_ms / 1000, request_id, limit_ms)
            heapq.heappush(self._heap, entry)

    def discard(self, request_id: str) -> None:
        self._entries.pop(request_id, None)
        if len(self._heap) > 2 * len(self._entries):
            self._heap = sorted(self._entries.values())

    def take_passed(self, now: float) -> list[tuple[str, DeadlineExceeded]]:
        passed = []
        while self.next <= now:
            _, request_id, limit = entry = heapq.heappop(self._heap)
            if self._entries.get(request_id) is entry:
                del self._entries[request_id]
                reason = f"deadline_ms: the request did not end within {limit} ms"
                passed.append((request_id, DeadlineExceeded(reason)))
        return passed
