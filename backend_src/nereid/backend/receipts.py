"""Keeps a large reply from being counted as a success until `postprocessing` has sent it.

Triton's shared memory may run out on the way there, or on the way back.
"""

from collections.abc import Callable

from nereid.backend.request_trace import RequestTrace
from nereid.errors import NereidError

WAIT_SECONDS = 30  # Triton tells nobody but the client of a chunk that it could not hand over


class Receipts:
    def __init__(self, record_end: Callable[[RequestTrace], None]) -> None:
        self._record_end = record_end
        self._awaited: dict[str, RequestTrace] = {}

    def expect(self, request_id: str, trace: RequestTrace) -> None:
        self._awaited[request_id] = trace

    def settle(self, request_id: str, was_sent: bool) -> None:
        if trace := self._awaited.pop(request_id, None):
            if not was_sent:
                trace.outcome = NereidError.code
            self._record_end(trace)

    def expire(self, now: float) -> None:
        for request_id, trace in list(self._awaited.items()):
            if now - trace.finished_time > WAIT_SECONDS:
                self.settle(request_id, was_sent=False)
