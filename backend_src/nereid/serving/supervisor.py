"""`nereid serve`: runs the engine, the gateway and Triton, and restarts whichever fails."""

import fcntl
import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from nereid.errors import StartupError, Unavailable
from nereid.processes import interrupt_on_stop_signals
from nereid.serving import protocol
from nereid.serving.banner import banner
from nereid.serving.gateway_process import GatewayProcess
from nereid.serving.key_masking import hide_from_ps
from nereid.serving.link import EngineLink
from nereid.serving.owner import kill_with_descendants
from nereid.serving.process_monitor import ProcessMonitor
from nereid.serving.triton_flags import TritonFlags
from nereid.serving.triton_process import TritonProcess
from nereid.serving.weights_record import WeightsRecord
from nereid.settings import Settings, flag_for

log = logging.getLogger(__name__)

TICK_SECONDS = 0.2
CALM_TICK_SECONDS = 0.5  # while all is well, so that an idle server costs next to nothing
EXIT_SECONDS = 5


def serve(
    settings: Settings, triton_arguments: list[str], on_ready: Callable[[Settings], None]
) -> None:
    """Runs the server until SIGINT, SIGTERM or SIGHUP. A second signal skips the drain.

    `on_ready` runs once, on a thread of its own, with settings that say how to reach Triton.
    """
    interrupt_on_stop_signals()
    if settings.api_key:
        hide_from_ps(os.getpid(), settings.api_key)
    # Every child is exec'd at once, and gRPC's preparations for a fork can block.
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    _check_ports(settings)
    flags = TritonFlags(settings, triton_arguments)

    with suppress(KeyboardInterrupt), ExitStack() as parts:
        triton = TritonProcess(settings, flags, parts.enter_context(_private_folder()))
        parts.callback(triton.close)
        gateway = GatewayProcess(settings, triton) if settings.gateway else None
        if gateway:
            parts.callback(gateway.stop)
            gateway.ensure_running()  # it starts while the model loads
        # The engine starts before Triton, so a bad model is one error, not one for each stub.
        log.info("loading %s", settings.model)
        engine = parts.enter_context(closing(_SupervisedEngine(settings)))
        parts.callback(triton.stop, EXIT_SECONDS)
        log.info("starting Triton")
        # Triton reports ready as soon as it has loaded, so the gateway must be up by then.
        while gateway and gateway.ensure_running():
            time.sleep(TICK_SECONDS / 4)
        try:
            _supervise(engine, triton, gateway, lambda: on_ready(triton.client_settings))
        except KeyboardInterrupt:
            if triton.process:  # it may be serving before its first health check
                _drain(engine, triton, gateway)


def _supervise(
    engine: "_SupervisedEngine",
    triton: TritonProcess,
    gateway: GatewayProcess | None,
    on_ready: Callable[[], None],
) -> None:
    monitor = ProcessMonitor(triton, engine.link)
    greeter = threading.Thread(target=on_ready, daemon=True)
    was_ready = False
    while True:
        troubles = [
            triton.ensure_running(),
            monitor.check(),
            engine.trouble(),
            gateway and gateway.ensure_running(),
        ]
        trouble = next(filter(None, troubles), None)
        triton.set_ready(not trouble)
        if trouble and was_ready:
            was_ready = False
            log.warning("not ready: %s", trouble)
        elif not trouble and not was_ready and triton.is_ready():
            was_ready = True
            first, *details = banner(triton.client_settings)
            log.info("%s", first)
            if greeter.ident is None:
                for line in details:
                    log.info("%s", line)
                greeter.start()
        time.sleep(CALM_TICK_SECONDS if was_ready else TICK_SECONDS / (1 if triton.is_up else 4))


def _drain(
    engine: "_SupervisedEngine", triton: TritonProcess, gateway: GatewayProcess | None
) -> None:
    """Lets running requests finish before Triton is told to stop.

    Triton cannot drain an ensemble: once it is stopping, postprocessing takes no chunks.
    """
    log.info("letting running requests finish; press Ctrl-C again to stop now")
    deadline = time.monotonic() + triton.settings.drain_seconds + EXIT_SECONDS
    drained = engine.drain()
    triton.set_ready(False)
    while not drained.wait(TICK_SECONDS) and time.monotonic() < deadline:
        triton.set_ready(False)
    time.sleep(0.5)  # the last responses are still on their way through Triton
    # The gateway stayed up to answer new requests with an error. Slow readers get the time left.
    if gateway:
        gateway.stop(max(deadline - time.monotonic(), 1))


def _check_ports(settings: Settings) -> None:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # The ports are all held at once, which also catches one port given twice.
    with ExitStack() as held:
        for name in ["http_port", "grpc_port", "metrics_port"] + ["api_port"] * settings.gateway:
            address = (settings.host, getattr(settings, name))
            try:
                listener = held.enter_context(socket.create_server(address, family=family))
            except OSError as cause:
                raise StartupError(
                    f"cannot listen on {settings.host} port {address[1]} ({flag_for(name)}): "
                    f"{str(cause.strerror).partition(' (')[0]}"
                ) from None
        if not (settings.api_key or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            log.warning("anyone who can reach %s can use this server: set --api-key", settings.host)


@contextmanager
def _private_folder() -> Iterator[Path]:
    with TemporaryDirectory(prefix="nereid-") as name:
        descriptor = os.open(name, os.O_RDONLY)
        # systemd deletes old temporary files unless they are under a locked folder.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield Path(name)
        finally:
            os.close(descriptor)


class _SupervisedEngine:
    """Keeps an engine alive for as long as the server runs."""

    def __init__(self, settings: Settings) -> None:
        self._stopping = False
        self._drained = threading.Event()
        try:
            self.link = EngineLink(settings, os.getpid(), self._on_message)
        except KeyboardInterrupt:
            _kill(psutil.Process().children())
            raise

    def trouble(self) -> str | None:
        return None if self.link.is_serving else "the engine is not serving"

    def drain(self) -> threading.Event:
        self._stopping = True
        try:
            self.link.send(protocol.Drain())
        except Unavailable:
            self._drained.set()
        return self._drained

    def close(self) -> None:
        self._stopping = True
        self.link.close()
        _kill([self.link.engine_process, *psutil.Process().children()])
        WeightsRecord(os.getpid()).remove()

    def _on_message(self, message: protocol.EngineMessage | None) -> None:
        if self._stopping and isinstance(message, protocol.Drained | None):
            self._drained.set()
        elif message is None:
            log.error("the engine died; restarting it")


def _kill(processes: list[psutil.Process]) -> None:
    psutil.wait_procs(kill_with_descendants(processes), timeout=EXIT_SECONDS)
