"""The thread that sends a model's requests to the engine, and its responses to Triton.

It owns every open reply. Other threads post work to it, so it needs no lock. Every call into a
reply is guarded, so whatever one raises ends that reply alone, once, with an error.
"""

import heapq
import itertools
import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Protocol

from nereid.backend.cancel_keys import CancelledKeys
from nereid.backend.feeds import Feeds
from nereid.backend.pacing import RESPONSES_PER_CORE, StreamPacer
from nereid.backend.receipts import Receipts
from nereid.backend.request_trace import RequestTrace
from nereid.backend.telemetry import RequestTelemetry
from nereid.cgroups import usable_cpus
from nereid.engine.deadlines import Deadlines
from nereid.engine.outputs import Output
from nereid.errors import Cancelled, NereidError, Unavailable
from nereid.logs import as_request_error, without_message
from nereid.serving import protocol
from nereid.serving.link import EngineLink
from nereid.settings import Settings

log = logging.getLogger(__name__)

# A request that sends nothing is checked for cancellation this often, to stop within a second.
CANCEL_CHECK_SECONDS = 0.3
# Checks cost CPU time, so beyond the front of the queue only a few requests get one, in turn.
CHECKED_IN_QUEUE = 64
CHECKED_IN_TURN = 16
# Triton crashes if a cancelled call ends while a write to it is still queued, so its end waits.
CANCELLED_END_SECONDS = 0.25
TELEMETRY_FLUSH_SECONDS = 0.5
IDLE_SECONDS = 1
WAITING_SECONDS = 0.1  # a request that is not with the engine by then counts as waiting


class PendingReply(Protocol):
    """A reply that waits for the outputs of one engine request."""

    id: str
    key: str  # by which its client may cancel it
    has_begun: bool  # whether it has sent a response
    trace: RequestTrace
    last_cancel_check: float  # when a cancellation last had a chance to show
    in_ensemble: bool  # if so, a cancellation can show with any response that it sends
    needs_receipt: bool  # its last response was large, and is still on its way

    @property
    def flush_cost(self) -> float:
        """The CPU time of the next `flush`, counted in responses through Triton."""

    def add(self, output: Output) -> bool:
        """Takes an output, and returns whether tokens now wait for the next `flush`."""

    def flush(self) -> None: ...

    def fail(self, failure: Output) -> None: ...

    def poll_cancelled(self) -> bool:
        """Checks for a cancellation, and returns whether the client is known to have left."""


class ResponseLoop:
    def __init__(
        self, settings: Settings, owner_pid: int, is_loaded: Callable[[], bool], subscribe: bool
    ) -> None:
        self.telemetry = RequestTelemetry(settings)
        self.feeds = Feeds()
        self.on_tick: Callable[[], None] = lambda: None
        self._settings = settings
        self._is_loaded = is_loaded
        self._drain_deadline = math.inf
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._open: dict[str, PendingReply] = {}  # oldest first
        self._in_engine: dict[str, PendingReply] = {}  # oldest first
        self._running: dict[str, PendingReply] = {}  # in the engine, and past its queue
        self._deadlines = Deadlines()
        self._receipts = Receipts(self.telemetry.record_end)
        self._reported_waiting = 0
        self._has_lost_engine = False
        self._just_cancelled = 0
        self._cancelled_keys = CancelledKeys()
        self._held_ends: deque[tuple[float, PendingReply, Output]] = deque()  # each when it is due
        self._unflushed: dict[str, PendingReply] = {}  # whose tokens wait for the pacer
        self._flushing: dict[str, PendingReply] = {}  # whose tokens are due
        self._tick_due = self._telemetry_due = 0.0
        max_rate = settings.max_stream_rate or RESPONSES_PER_CORE * usable_cpus()
        self._pacer = StreamPacer(settings.stream_interval_ms / 1000, max_rate)
        self.link = EngineLink(settings, owner_pid, self._post_message, subscribe=subscribe)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def post(self, work: Callable[[], None]) -> None:
        """Queues work for the loop's thread. Other threads may call this, `close` and `is_open`."""
        self._work.put(work)

    def close(self) -> None:
        self._work.put(None)
        self._thread.join()
        self._send_held_ends(math.inf)
        self._receipts.expire(math.inf)
        self.telemetry.close()

    def open(self, reply: PendingReply) -> None:
        self._open[reply.id] = reply
        self._tick_due = min(self._tick_due, time.monotonic() + CANCEL_CHECK_SECONDS / 3)
        if reply.key in self._cancelled_keys:
            self.cancel([reply.id])

    def is_open(self, reply: PendingReply) -> bool:
        return reply.id in self._open

    def set_deadline(self, reply: PendingReply, limit_ms: int | None) -> None:
        """Enforces deadlines here too: a request may wait outside the engine, or a step be long."""
        if self.is_open(reply):
            self._deadlines.add(reply.id, reply.trace.arrival_time, limit_ms)

    def send(self, reply: PendingReply, request: protocol.Request) -> None:
        if not self.is_open(reply):
            return
        if isinstance(request, protocol.Submit | protocol.Embed):
            trace, options = reply.trace, request.options
            trace.prompt_tokens, trace.priority = len(request.prompt), options.priority
            trace.traceparent = trace.traceparent or options.traceparent
            request.group = trace.id  # the prompts of a list come under one id
            self.set_deadline(reply, options.deadline_ms)
        try:
            self.link.send(request)
        except Exception as error:
            self.fail(reply, as_request_error(error))
        else:
            self._in_engine[reply.id] = reply

    def attempt(self, reply: PendingReply, work: Callable[[], None]) -> None:
        """Does work for an open reply, which fails if the work raises."""
        try:
            work()
        except Exception as error:
            self.fail(reply, as_request_error(error))

    def fail(self, reply: PendingReply, error: NereidError) -> None:
        self.deliver(Output.failure(reply.id, error))

    def cancel(self, request_ids: Iterable[str]) -> None:
        self._fail_all(request_ids, Cancelled("the request was cancelled"))

    def cancel_everywhere(self, keys: list[str]) -> None:
        """Ends the requests with these keys, in whichever model they are or are yet to arrive."""
        elsewhere = set(keys) - {reply.key for reply in self._open.values()}
        self._cancel_keys(keys)
        if elsewhere:
            with suppress(Unavailable):
                self.link.send(protocol.CancelKeys(list(elsewhere)))

    def forget(self, reply: PendingReply) -> None:
        """Stops tracking a reply, and records nothing. Whoever takes its request over does that."""
        for table in (self._open, self._in_engine, self._running, self._unflushed, self._flushing):
            table.pop(reply.id, None)
        self._deadlines.discard(reply.id)

    def deliver(self, output: Output, received_at: float | None = None) -> None:
        reply = self._open.get(output.request_id)
        if reply is None:
            return
        if output.began_at:
            reply.trace.scheduled_time, self._running[reply.id] = output.began_at, reply
            return
        received_at = received_at or time.monotonic()
        self.telemetry.record_output(reply.trace, output, received_at)
        if output.error:
            self._end_with(reply, output)
            return
        if is_last := output.is_last:
            self.forget(reply)
        try:
            if reply.add(output) and not self._has_unsent(reply):
                self._pacer.note_waiting(received_at)
                self._unflushed[reply.id] = reply
        except Exception as error:
            self._end_with(reply, Output.failure(reply.id, as_request_error(error)))
            return
        if is_last and reply.needs_receipt:
            self._receipts.expect(reply.id, reply.trace)
        elif is_last:
            self.telemetry.record_end(reply.trace)

    def _end_with(self, reply: PendingReply, failure: Output) -> None:
        if reply.id in self._in_engine:
            self.link.cancel(reply.id)
        self.forget(reply)
        self._just_cancelled += failure.error_code == Cancelled.code
        reply.trace.note_error(failure.error_code, failure.error)
        self.telemetry.record_end(reply.trace)
        is_call_cancelled = (
            failure.error_code == Cancelled.code and reply.key not in self._cancelled_keys
        )
        if is_call_cancelled and reply.has_begun:
            self._held_ends.append((time.monotonic() + CANCELLED_END_SECONDS, reply, failure))
        else:
            _send_failure(reply, failure)

    def _send_held_ends(self, now: float) -> None:
        while self._held_ends and self._held_ends[0][0] <= now:
            _send_failure(*self._held_ends.popleft()[1:])

    def _cancel_keys(self, keys: list[str]) -> None:
        self._cancelled_keys.add(keys)
        self.cancel(each.id for each in self._open.values() if each.key in self._cancelled_keys)
        self.feeds.close(keys)

    def _run(self) -> None:
        while True:
            due = min(self._pacer.due, self._tick_due, self._deadlines.next)
            try:
                work = self._work.get(timeout=max(0, due - time.monotonic()))
            except queue.Empty:
                work = self._run_timers
            if work is None:
                return
            try:
                with self.link.heartbeat:
                    work()
                    self._run_timers()
            except Exception as error:  # it belongs to no one reply, and must not end the loop
                log.error("the response loop failed: %s", without_message(error))

    def _run_timers(self) -> None:
        now = time.monotonic()
        for request_id, error in self._deadlines.take_passed(now):
            self.deliver(Output.failure(request_id, error))
        # Other work goes first, so that no first token waits behind all the streams' responses,
        # and so that falling behind means fewer responses.
        while self._work.empty() and (self._flushing or now >= self._pacer.due):
            if self._flushing:
                reply = self._flushing.popitem()[1]
                self.attempt(reply, reply.flush)
            else:
                self._flushing, self._unflushed = self._unflushed, {}
                self._pacer.note_sent(sum(each.flush_cost for each in self._flushing.values()))
        if now >= self._tick_due:
            is_busy = self._open or self._held_ends
            self._tick_due = now + (CANCEL_CHECK_SECONDS / 3 if is_busy else IDLE_SECONDS)
            self._tick(now)
        self.feeds.flush()

    def _tick(self, now: float) -> None:
        if now >= self._pacer.held_until:
            self._look_for_cancellations(now)
        self._send_held_ends(now)
        self._enforce_unload_deadline(now)
        self._receipts.expire(now)
        self.feeds.close_unwanted(now)
        self._report_waiting(now)
        self.on_tick()
        if now >= self._telemetry_due or not self._open:
            self._telemetry_due = now + TELEMETRY_FLUSH_SECONDS
            self.telemetry.flush()

    def _look_for_cancellations(self, now: float) -> None:
        front = itertools.islice(self._in_engine.values(), len(self._running) + CHECKED_IN_QUEUE)
        self._poll_cancellations([*self._running.values(), *front], now)
        # Clients tend to give up together, so each cancellation means checking more of the rest.
        count, self._just_cancelled = CHECKED_IN_TURN + 2 * self._just_cancelled, 0
        self._poll_cancellations(
            heapq.nsmallest(count, self._open.values(), lambda r: r.last_cancel_check), now
        )

    def _poll_cancellations(self, replies: list[PendingReply], now: float) -> None:
        for reply in replies:
            is_due = now - reply.last_cancel_check > CANCEL_CHECK_SECONDS and self.is_open(reply)
            if is_due and not (reply.in_ensemble and self._has_unsent(reply)):
                self.attempt(reply, partial(self._poll_cancellation, reply))

    def _has_unsent(self, reply: PendingReply) -> bool:
        return reply.id in self._unflushed or reply.id in self._flushing

    def _poll_cancellation(self, reply: PendingReply) -> None:
        if reply.poll_cancelled():
            self.cancel([reply.id])

    def _report_waiting(self, now: float) -> None:
        """Tells the engine's gauge how many requests wait to be tokenized, or behind a turn."""
        outside = (self._open[key].trace for key in self._open.keys() - self._in_engine.keys())
        count = sum(now - trace.arrival_time > WAITING_SECONDS for trace in outside)
        if count != self._reported_waiting:
            with suppress(Unavailable):
                self.link.send(protocol.WaitingCount(count))
                self._reported_waiting = count

    def _enforce_unload_deadline(self, now: float) -> None:
        # Triton does not tell a model that is being unloaded. It waits for every reply to end.
        if not self._open:
            self._drain_deadline = math.inf
        elif now > self._drain_deadline:
            self._fail_all(self._open, Unavailable("the model was unloaded"))
        elif self._drain_deadline == math.inf and not self._is_loaded():
            self._drain_deadline = now + self._settings.drain_seconds

    def _post_message(self, message: protocol.EngineMessage | None) -> None:
        """Runs on the link's thread, so the arrival time is right even when the loop is behind."""
        self.post(partial(self._on_message, message, time.monotonic()))

    def _on_message(self, message: protocol.EngineMessage | None, received_at: float) -> None:
        """Acts on a message from the engine. None means that the engine has died."""
        metrics = self.telemetry.metrics
        match message:
            case protocol.StepOutputs(outputs):
                for output in outputs:
                    self.deliver(output, received_at)
                self._pacer.note_step(received_at)
            case protocol.StatsReport(stats, weights_version, is_first, lora_usage):
                metrics.report(stats)
                metrics.lora_gauge.show(lora_usage)
                metrics.record("weights_version", weights_version)
                # Every model sees an engine die, but only one gets the next one's first report.
                metrics.record("engine_restarts_total", is_first and self._has_lost_engine)
            case protocol.Backpressure():  # waiting tokens then share a response
                self._pacer.held_until = time.monotonic() + protocol.BACKPRESSURE_SECONDS
            case protocol.CancelKeys(keys):
                self._cancel_keys(keys)
            case protocol.Receipt(request_id, error):
                self._receipts.settle(request_id, was_sent=not error)
                if error:
                    self.deliver(Output.failure(request_id, NereidError(error)))
            case None:
                self._has_lost_engine, self._reported_waiting = True, 0
                metrics.note_engine_gone()
                self._fail_all(self._in_engine, Unavailable("the engine died, and is restarting"))

    def _fail_all(self, request_ids: Iterable[str], error: NereidError) -> None:
        for request_id in list(request_ids):
            self.deliver(Output.failure(request_id, error))


def _send_failure(reply: PendingReply, failure: Output) -> None:
    try:
        reply.fail(failure)
    except Exception as error:
        log.error("an error could not be sent: %s", without_message(error))
