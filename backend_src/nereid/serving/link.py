"""A process's attachment to its server's one engine.

No model owns the engine, because Triton loads, unloads and reloads them in any order. Whoever finds
it missing starts it, at first or after a crash. Binding its socket is the lock that picks one.
Whoever finds it silent for too long kills it.
With replicas, the models' engine is the router, and the router has a link to each real one.
"""

import errno
import logging
import mmap
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import structs

from nereid.errors import Overloaded, StartupError, Unavailable
from nereid.logs import stderr_writer
from nereid.processes import pid_namespace, start_module
from nereid.serving import protocol
from nereid.serving.channel import MAX_BACKLOG_BYTES, Channel
from nereid.serving.owner import kill_with_descendants
from nereid.serving.protocol import EngineMessage
from nereid.serving.variables import HEARTBEATS_VARIABLE
from nereid.serving.watchdog import Backoff, Heartbeat, Watchdog, beat_seconds
from nereid.settings import Settings

log = logging.getLogger(__name__)

EXIT_WAIT_SECONDS = 0.2


class EngineLink:
    """A client of the engine's socket, which starts the engine and reconnects as needed.

    `on_message` runs on the link's thread, and gets None when the engine has died.
    """

    def __init__(
        self,
        settings: Settings,
        owner_pid: int,
        on_message: Callable[[EngineMessage | None], None] = lambda message: None,
        subscribe: bool = False,
        replica: int | None = None,
    ) -> None:
        self._settings, self._owner_pid, self._replica = settings, owner_pid, replica
        self._on_message, self._subscribe = on_message, subscribe
        self._closed = threading.Event()
        self.lora_names: list[str] = []
        # All links to one engine see the same bytes, unless /proc hides the engine's files.
        self.shared_memory = mmap.mmap(-1, protocol.SHARED_BYTES)
        self._watchdog, self._backoff = Watchdog(settings), Backoff()
        folder = os.getenv(HEARTBEATS_VARIABLE)
        self.heartbeat = Heartbeat(Path(folder, str(os.getpid())) if folder else None)
        self._attach()
        self.heartbeat.beat()
        for duty in (self._receive_loop, self._watch):
            threading.Thread(target=duty, daemon=True).start()

    @property
    def settings(self) -> Settings:
        """The settings, with the batch size that the engine has chosen for its device."""
        return structs.replace(self._settings, max_batch_size=self.batch_size)

    @property
    def is_serving(self) -> bool:
        """False while the engine is dead, silent or draining."""
        return self.connected and self._takes_requests and not self._watchdog.is_late

    def send(self, message: EngineMessage) -> None:
        # The other messages are tiny, and no more than the requests that were let in.
        if self._channel.is_full and isinstance(message, protocol.Submit | protocol.Embed):
            raise Overloaded(f"{MAX_BACKLOG_BYTES >> 20} MiB wait for the engine, the limit")
        with suppress(OSError):
            if self.connected:
                self._channel.send(message)
                return
        raise Unavailable("the engine is restarting")

    def cancel(self, request_id: str) -> None:
        with suppress(Unavailable):  # the request died with the engine
            self.send(protocol.Cancel(request_id))

    def kill_engine(self) -> None:
        kill_with_descendants([self.engine_process])

    def close(self) -> None:
        self._closed.set()
        self._channel.shutdown()

    def _receive_loop(self) -> None:
        while not self._closed.is_set():
            with suppress(OSError, EOFError):
                while True:
                    self._handle(self._channel.receive())
            self.connected = False
            self._backoff.note_down()
            self._channel.shutdown()
            self._on_message(None)
            # The pause lets a dying engine release its address and its memory.
            while not self.connected and not self._closed.wait(EXIT_WAIT_SECONDS):
                try:
                    self._attach()
                except StartupError as error:
                    self._backoff.note_down()
                    log.error("the engine did not restart: %s", error)

    def _handle(self, message: EngineMessage) -> None:
        self._watchdog.feed()
        if isinstance(message, protocol.Pong):
            self._takes_requests = message.is_serving
        elif isinstance(message, protocol.Loras):
            self.lora_names = [adapter.name for adapter in message.adapters]
        else:
            self._on_message(message)

    def _watch(self) -> None:
        while not self._closed.wait(beat_seconds(self._settings)):
            self.heartbeat.beat()
            self._watchdog.tick()
            if self.connected and self._watchdog.has_stalled:
                name = "the engine" if self._replica is None else f"replica {self._replica}"
                log.error("%s has been silent for %.0f s; killing it", name, self._watchdog.silence)
                self._watchdog.feed()
                self.kill_engine()
            with suppress(Unavailable):
                self.send(protocol.Ping(stderr_writer().take_dropped()))

    def _attach(self) -> None:
        # A second try, since the first may have reached an engine that was just ending.
        for _ in range(2):
            with suppress(ConnectionError, EOFError, psutil.NoSuchProcess):
                if not (channel := self._connect()):
                    return
                self._channel = channel
                greeting = self._channel.receive()
                if isinstance(greeting, protocol.StartupFailed):
                    raise StartupError(greeting.reason)
                assert isinstance(greeting, protocol.Ready)
                if self._subscribe:
                    self._channel.send(protocol.Subscribe())
                self.tokenizer_data, self.batch_size = greeting.tokenizer, greeting.batch_size
                self.engine_process = psutil.Process(greeting.pid)
                shared = Path(f"/proc/{greeting.pid}/fd/{greeting.shared_file}")
                with suppress(OSError), shared.open("r+b") as file:
                    self.shared_memory = mmap.mmap(file.fileno(), protocol.SHARED_BYTES)
                self._watchdog.feed()
                self._backoff.note_up()
                self.connected = self._takes_requests = True
                return
        raise StartupError(
            "the engine died while loading. If no cause is shown above, the system probably "
            "killed it for lack of memory"
        )

    def _connect(self) -> Channel | None:
        """Connects, starting the engine if there is none. None if it is too soon for a restart."""
        # An abstract address leaves no file behind. Containers may share addresses and reuse pids.
        address = f"\0nereid-engine-{pid_namespace()}-{self._owner_pid}"
        if self._replica is not None:
            address += f"-{self._replica}"
        while True:
            with socket.socket(socket.AF_UNIX) as listener:
                starts = self._backoff.is_due and _try_bind(listener, address)
                connection = socket.socket(socket.AF_UNIX)
                if connection.connect_ex(address) == 0:
                    if starts:
                        self._start_engine(listener)
                    return Channel(connection)
                connection.close()
            if not self._backoff.is_due:
                return None
            time.sleep(0.01)  # another process has bound the address and is about to listen

    def _start_engine(self, listener: socket.socket) -> None:
        routes = self._settings.replicas > 1 and self._replica is None
        module = "nereid.serving.router" if routes else "nereid.serving.engine_process"
        arguments = [listener.fileno(), self._owner_pid, *([] if routes else [self._replica or 0])]
        environment = self._settings.as_environment() | {HEARTBEATS_VARIABLE: ""}
        start_module(module, arguments, environment, [listener.fileno()])


def _try_bind(listener: socket.socket, address: str) -> bool:
    try:
        listener.bind(address)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    listener.listen()
    return True
