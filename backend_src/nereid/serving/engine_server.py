"""The socket server that the models attach to, in the engine's process or in the router's.

The process ends when its last attachment does, or with its owner.
"""

import logging
import os
import selectors
import socket
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from nereid.engine.lora.adapter import LoraUsage
from nereid.engine.lora.catalog import LoraCatalog
from nereid.engine.outputs import Output, Stats
from nereid.errors import Cancelled, StartupError, Unavailable
from nereid.logs import as_request_error, log_to_stderr, stderr_writer
from nereid.memory_file import open_memory_file
from nereid.processes import collect_garbage_seldom
from nereid.serving import protocol
from nereid.serving.channel import Channel
from nereid.serving.lora_record import with_recorded_loras
from nereid.serving.owner import OwnerWatcher
from nereid.serving.protocol import EngineMessage
from nereid.serving.weights_record import WeightsRecord
from nereid.settings import Settings
from nereid.text.tokenizer import TokenizerData

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.25
# The wait for the rest of a message. Its sender may have stalled, which must not stall the engine.
RECEIVE_TIMEOUT_MICROSECONDS = 20_000


class Worker(ABC):
    """What runs an `EngineServer`'s requests: an engine, or the router of several."""

    tokenizer: TokenizerData
    batch_size: int
    weights_version: int
    loras: LoraCatalog
    wakeup: int | None = None  # a descriptor that is readable while `step` has news

    @property
    def is_serving(self) -> bool:
        return True

    @abstractmethod
    def submit(self, request: protocol.Request) -> None: ...

    def commit(self) -> None:
        """Lets a replica write the weights of the update that it has checked."""
        raise NotImplementedError

    @abstractmethod
    def cancel(self, request_id: str) -> None:
        """Stops a request, or does nothing if it has ended."""

    @abstractmethod
    def step(self) -> list[Output]: ...

    @abstractmethod
    def poll_timeout(self) -> float | None:
        """The seconds that may pass before the next step. None is until something happens."""

    @abstractmethod
    def stats(self) -> Stats: ...

    @abstractmethod
    def lora_usage(self) -> LoraUsage: ...


class _Reported(NamedTuple):
    """What the last `StatsReport` was made from. The next is sent only if any of it changes."""

    subscriber: Channel | None
    stats: Stats
    weights_version: int
    lora_usage: LoraUsage


class EngineServer:
    """The process's main loop: it reads messages, steps the worker, and sends out the outputs."""

    def __init__(
        self, worker: Worker, listener: socket.socket, owner: OwnerWatcher, drain_seconds: float
    ) -> None:
        self._worker = worker
        self._listener = listener
        self._owner = owner
        self._drain_seconds = drain_seconds
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ, self._accept)
        if worker.wakeup is not None:
            self._selector.register(worker.wakeup, selectors.EVENT_READ)
        self._attached: list[Channel] = []
        self._subscribers: list[Channel] = []
        self._submitters: dict[str, Channel] = {}
        self._waiting_outside: dict[Channel, int] = {}
        self._dropped_log_lines = 0
        self._drain_deadline: float | None = None
        self._drainer: Channel | None = None
        self._announced_loras = worker.loras.adapters
        self._reported = _Reported(None, Stats(), worker.weights_version, LoraUsage())
        self._report_due = 0.0
        self._status = protocol.Pong(is_serving=True)
        shared_file = open_memory_file("shared")
        os.ftruncate(shared_file, protocol.SHARED_BYTES)
        self._greeting = protocol.Ready(
            os.getpid(), worker.tokenizer, worker.batch_size, shared_file
        )

    def run(self) -> None:
        self._read(timeout=0)
        while self._attached:
            self._step()
            self._announce_status()
            self._read(self._worker.poll_timeout())

    def _read(self, timeout: float | None) -> None:
        # Bounded in time, so that a flood of requests cannot starve those already running.
        events, deadline = self._selector.select(timeout), time.monotonic() + REPORT_SECONDS
        while readers := [key.data for key, _ in events if key.data]:
            for read in readers:
                read()
            events = self._selector.select(0) if time.monotonic() < deadline else []

    def _accept(self) -> None:
        with suppress(OSError):
            channel = Channel(self._listener.accept()[0])
            channel.set_receive_timeout(RECEIVE_TIMEOUT_MICROSECONDS)
            self._selector.register(channel, selectors.EVENT_READ, partial(self._receive, channel))
            self._attached.append(channel)
            self._owner.note_attached(channel.peer_pid)
            channel.send(self._greeting)
            channel.send(self._status)
            channel.send(protocol.Loras(list(self._announced_loras.values())))

    def _receive(self, channel: Channel) -> None:
        try:
            message = channel.receive()
        except BlockingIOError:
            pass
        except (OSError, EOFError):
            self._detach(channel)
        else:
            self._handle(channel, message)

    def _detach(self, channel: Channel) -> None:
        self._selector.unregister(channel)
        self._attached.remove(channel)
        self._waiting_outside.pop(channel, None)
        channel.shutdown()
        if channel in self._subscribers:
            self._subscribers.remove(channel)
        for request_id in [key for key, other in self._submitters.items() if other is channel]:
            self._drop(request_id)

    def _handle(self, channel: Channel, message: EngineMessage) -> None:
        match message:
            case protocol.Subscribe():
                self._subscribers.append(channel)
            case protocol.Submit() | protocol.Embed() | protocol.Update() | protocol.ChangeLora():
                request_id = message.request_id
                try:
                    if self._drain_deadline:
                        raise Unavailable("the server is shutting down")
                    self._worker.submit(message)
                    self._submitters[request_id] = channel
                except Exception as error:
                    self._worker.cancel(request_id)
                    failure = Output.failure(request_id, as_request_error(error))
                    _send(channel, protocol.StepOutputs([failure]))
            case protocol.Loras(adapters):
                self._worker.loras.replace_all(adapters)
            case protocol.Commit():
                self._worker.commit()
            case protocol.Cancel(request_id):
                self._drop(request_id)
                # Subscribers hear even of an id unknown here: a turn may wait in its conversation.
                failure = Output.failure(request_id, Cancelled("the request was cancelled"))
                for subscriber in self._subscribers:
                    if subscriber is not channel:
                        _send(subscriber, protocol.StepOutputs([failure]))
            case protocol.Backpressure() | protocol.Receipt():
                for subscriber in self._subscribers:
                    _send(subscriber, message)
            case protocol.CancelKeys():
                for other in self._attached:
                    if other is not channel:
                        _send(other, message)
            case protocol.WaitingCount(count):
                self._waiting_outside[channel] = count
            case protocol.Ping(dropped_log_lines):
                self._dropped_log_lines += dropped_log_lines + stderr_writer().take_dropped()
                _send(channel, self._status)
            case protocol.Drain():
                self._drain_deadline = time.monotonic() + self._drain_seconds
                self._drainer = channel

    def _drop(self, request_id: str) -> None:
        self._worker.cancel(request_id)
        self._submitters.pop(request_id, None)

    def _step(self) -> None:
        if self._submitters and self._drain_deadline and time.monotonic() > self._drain_deadline:
            error = Unavailable("the server shut down before the reply was finished")
            outputs = [Output.failure(request_id, error) for request_id in self._submitters]
        else:
            outputs = self._worker.step()
        messages = {channel: protocol.StepOutputs([]) for channel in set(self._submitters.values())}
        for output in outputs:
            # An update that is cancelled too late still ends, with nobody to tell.
            if submitter := self._submitters.get(output.request_id):
                messages[submitter].outputs.append(output)
            if output.is_last:
                self._drop(output.request_id)
        # Stats go before outputs, so the metrics include a reply by the time its client has it.
        is_updated = self._worker.weights_version != self._reported.weights_version
        if not self._submitters or is_updated or time.monotonic() > self._report_due:
            self._report()
        self._announce_loras()
        for channel, message in messages.items():
            _send(channel, message)
        if self._drainer and not self._submitters:
            _send(self._drainer, protocol.Drained())

    def _report(self) -> None:
        if not self._subscribers:
            return
        subscriber, last, worker = self._subscribers[0], self._reported, self._worker
        now = _Reported(subscriber, self._stats(), worker.weights_version, worker.lora_usage())
        if now != last:
            stats, is_first = now.stats.since(last.stats), last.subscriber is None
            report = protocol.StatsReport(stats, now.weights_version, is_first, now.lora_usage)
            _send(subscriber, report)
            self._reported = now
        self._report_due = time.monotonic() + REPORT_SECONDS

    def _stats(self) -> Stats:
        stats = self._worker.stats()
        stats.requests_waiting += sum(self._waiting_outside.values())
        stats.log_lines_dropped_total += self._dropped_log_lines
        stats.engine_backlog_bytes += sum(channel.backlog_bytes for channel in self._attached)
        return stats

    def _announce_loras(self) -> None:
        if (adapters := self._worker.loras.adapters) is not self._announced_loras:
            self._announced_loras = adapters
            for channel in self._attached:
                _send(channel, protocol.Loras(list(adapters.values())))

    def _announce_status(self) -> None:
        status = protocol.Pong(self._worker.is_serving and not self._drain_deadline)
        if status != self._status:
            self._status = status
            for channel in self._attached:
                _send(channel, status)


def _send(channel: Channel, message: EngineMessage) -> None:
    # Dropping a message would leave a gap in a reply. This way the peer fails all of its requests.
    if channel.is_full:
        channel.shutdown()
        return
    with suppress(OSError):  # the next read finds the connection closed
        channel.send(message)


def run_engine_server(load: Callable[[Settings, WeightsRecord], Worker]) -> None:
    """Loads a worker, serves it, and exits. sys.argv must begin with LISTENER_FD OWNER_PID."""
    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.setblocking(False)
    owner = OwnerWatcher(int(sys.argv[2]))
    log_to_stderr()
    try:
        record = WeightsRecord(int(sys.argv[2]))
        with record.applied_to(Settings.from_environment()) as settings:
            worker = load(with_recorded_loras(settings, record), record)
    except StartupError as error:
        with suppress(BlockingIOError):
            while True:
                _send(Channel(listener.accept()[0]), protocol.StartupFailed(str(error)))
    else:
        collect_garbage_seldom()
        try:
            EngineServer(worker, listener, owner, settings.drain_seconds).run()
        except Exception:  # as when the weights are half written, or the new ones not recorded
            log.exception("the engine cannot go on")
            os._exit(1)
    # No clean-up: while the interpreter unwound, the next engine would find the address taken.
    os._exit(0)
