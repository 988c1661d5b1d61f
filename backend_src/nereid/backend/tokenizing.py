"""Tokenizes prompts on threads, by size, so that a large one never holds up a smaller one."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from nereid.backend.inputs import TokenizingJob
from nereid.backend.response_loop import PendingReply, ResponseLoop
from nereid.cgroups import one_for_every
from nereid.errors import Overloaded
from nereid.logs import as_request_error
from nereid.settings import Settings

T = TypeVar("T")

INLINE_BYTES = 2 << 10  # about a millisecond's work, which is not worth a thread's
LANE_BYTES = (16 << 10, 128 << 10, math.inf)  # the largest prompt of each lane
MAX_WAITING_BYTES = 128 << 20  # in each lane


class Lane:
    """The threads and the backlog for prompts of up to `largest` bytes."""

    def __init__(self, largest: float, threads: int) -> None:
        self.largest = largest
        # The largest prompts go one at a time, since each may take hundreds of megabytes.
        self.threads = ThreadPoolExecutor(threads if largest < math.inf else 1)
        self.waiting = self.waiting_bytes = 0


class TokenizingLanes:
    """Runs jobs in thread pools, by size. A waiting reply is open, so it can still be ended."""

    def __init__(self, loop: ResponseLoop, settings: Settings) -> None:
        self._loop, self._max_waiting = loop, settings.max_requests
        threads = settings.tokenizer_threads or one_for_every(2, most=8)
        self._lanes = [Lane(largest, threads) for largest in LANE_BYTES]

    def enqueue(
        self, reply: PendingReply, job: TokenizingJob[T], then: Callable[[T], None]
    ) -> None:
        """Call this on the loop's thread. `then` runs there too, unless the reply has ended."""
        lane = next(lane for lane in self._lanes if job.size <= lane.largest)
        if lane.waiting >= self._max_waiting:
            error = Overloaded(f"{lane.waiting} prompts wait to be tokenized, the limit")
        elif lane.waiting_bytes >= MAX_WAITING_BYTES:
            error = Overloaded(f"{MAX_WAITING_BYTES >> 20} MiB wait to be tokenized, the limit")
        else:
            lane.waiting += 1
            lane.waiting_bytes += job.size
            lane.threads.submit(self._run, lane, reply, job, then)
            return
        self._loop.fail(reply, error)

    def _run(
        self, lane: Lane, reply: PendingReply, job: TokenizingJob[T], then: Callable[[T], None]
    ) -> None:
        outcome: Callable[[], None] | None = None
        if self._loop.is_open(reply):
            try:
                with self._loop.link.heartbeat:
                    outcome = partial(then, job.run())
            except Exception as error:
                outcome = partial(self._loop.fail, reply, as_request_error(error))
        self._loop.post(partial(self._finish, lane, job.size, reply, outcome))

    def _finish(
        self, lane: Lane, size: int, reply: PendingReply, outcome: Callable[[], None] | None
    ) -> None:
        lane.waiting -= 1
        lane.waiting_bytes -= size
        if outcome and self._loop.is_open(reply):
            self._loop.attempt(reply, outcome)
