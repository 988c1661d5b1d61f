"""The thread that owns a model's replies. Others post work to it, so it needs no lock."""

import heapq
import itertools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from nereid.backend.metrics import Metrics
from nereid.engine.outputs import Output
from nereid.errors import Cancelled, NereidError, Unavailable
from nereid.serving import protocol
from nereid.serving.link import EngineLink
from nereid.settings import Settings

log = logging.getLogger(__name__)

# A request that sends nothing is probed this often, so that it stops within a second if cancelled.
PROBE_SECONDS = 0.3
# Probes cost CPU time, so beyond the front of the queue only a few go out at a time, in turn.
PROBED_IN_QUEUE = 64
PROBED_IN_TURN = 16


class Pending(Protocol):
    """What waits for the outputs of one of the engine's requests."""

    id: str
    last_heard: float  # when a cancellation last had a chance to show

    def add(self, output: Output) -> bool:
        """Whether it now holds something for the next `flush`."""

    def flush(self) -> None: ...

    def fail(self, failure: Output) -> None: ...

    def probe(self) -> bool:
        """Whether the client is known to have left."""


class Pump:
    def __init__(self, settings: Settings, owner_pid: int, is_loaded: Callable[[], bool]) -> None:
        self.metrics = Metrics()
        self.on_tick: Callable[[], None] = lambda: None
        self._settings = settings
        self._is_loaded = is_loaded
        self._drain_deadline = math.inf
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._open: dict[str, Pending] = {}  # oldest first
        self._in_engine: dict[str, Pending] = {}  # in the order in which it will run them
        self._just_cancelled = 0
        self._unflushed: dict[str, Pending] = {}
        self._flush_due = self._tick_due = self._heard_at = 0.0
        self.link = EngineLink(
            settings, owner_pid, lambda m: self.post(partial(self._hear, m)), subscribe=True
        )
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def post(self, work: Callable[[], None]) -> None:
        """The one method, besides `close`, that other threads may call."""
        self._work.put(work)

    def close(self) -> None:
        self._work.put(None)
        self._thread.join()

    def open(self, reply: Pending) -> None:
        self._open[reply.id] = reply

    def is_open(self, reply: Pending) -> bool:
        return reply.id in self._open

    def send(self, reply: Pending, request: protocol.Request) -> None:
        try:
            self.link.send(request)
        except Unavailable as error:
            self.fail(reply, error)
            return
        if not self._in_engine:
            self._heard_at = time.monotonic()
        self._in_engine[reply.id] = reply

    def fail(self, reply: Pending, error: NereidError) -> None:
        self.deliver(Output.failure(reply.id, error))

    def deliver(self, output: Output) -> None:
        reply = self._open.get(output.request_id)
        if reply is None:
            return
        if output.error and reply.id in self._in_engine:
            self.link.cancel(reply.id)
        if output.is_last:
            del self._open[reply.id]
            self._in_engine.pop(reply.id, None)
            self._unflushed.pop(reply.id, None)
        if output.error:
            self._just_cancelled += output.error_code == Cancelled.code
            reply.fail(output)
        elif reply.add(output):
            self._unflushed[reply.id] = reply

    def _run(self) -> None:
        while True:
            due = min(self._flush_due, self._tick_due) if self._unflushed else self._tick_due
            try:
                work = self._work.get(timeout=max(0, due - time.monotonic()))
            except queue.Empty:
                work = self._keep_time
            if work is None:
                return
            try:
                work()
                self._keep_time()
            except Exception:  # one reply's fault must not silence the others
                log.exception("a reply could not be sent")

    def _keep_time(self) -> None:
        now = time.monotonic()
        # A response costs as much CPU time as a good part of a token, so tokens share them.
        # Outputs already waiting are taken first, so that falling behind means fewer responses.
        if self._unflushed and now >= self._flush_due and self._work.empty():
            self._flush_due = now + self._settings.stream_interval_ms / 1000
            while self._unflushed:
                self._unflushed.popitem()[1].flush()
        if now >= self._tick_due:
            self._tick_due = now + (PROBE_SECONDS / 3 if self._open else PROBE_SECONDS)
            self._tick(now)

    def _tick(self, now: float) -> None:
        count = self._settings.max_batch_size + PROBED_IN_QUEUE
        self._probe(list(itertools.islice(self._in_engine.values(), count)), now)
        # Clients tend to give up together, so each that has is a reason to ask more of the rest.
        count, self._just_cancelled = PROBED_IN_TURN + 2 * self._just_cancelled, 0
        self._probe(heapq.nsmallest(count, self._open.values(), lambda r: r.last_heard), now)
        if (
            self._in_engine
            and self._work.empty()
            and now - self._heard_at > self._settings.stall_seconds
        ):
            log.error("the engine has been silent for %.0f s; killing it", now - self._heard_at)
            self._heard_at = now
            self.link.kill_engine()
        self._bound_unloading(now)
        self.on_tick()

    def _probe(self, replies: list[Pending], now: float) -> None:
        for reply in replies:
            if now - reply.last_heard > PROBE_SECONDS and self.is_open(reply) and reply.probe():
                self.fail(reply, Cancelled("the request was cancelled"))

    def _bound_unloading(self, now: float) -> None:
        # Triton does not tell a model that is being unloaded. It waits for every reply to end.
        if not self._open:
            self._drain_deadline = math.inf
        elif now > self._drain_deadline:
            self._fail_all(self._open, Unavailable("the model was unloaded"))
        elif self._drain_deadline == math.inf and not self._is_loaded():
            self._drain_deadline = now + self._settings.drain_seconds

    def _hear(self, message: protocol.Message | None) -> None:
        self._heard_at = time.monotonic()
        match message:
            case protocol.Progress(outputs):
                for output in outputs:
                    self.deliver(output)
            case protocol.Report(stats, weights_version):
                self.metrics.report(stats)
                self.metrics.record("weights_version", weights_version)
            case None:
                self._fail_all(self._in_engine, Unavailable("the engine died, and is restarting"))

    def _fail_all(self, request_ids: Iterable[str], error: NereidError) -> None:
        for request_id in list(request_ids):
            self.deliver(Output.failure(request_id, error))
