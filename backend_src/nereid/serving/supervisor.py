"""`nereid serve`: starts the engine and Triton, restarts a dead Triton, and cleans up."""

import itertools
import logging
import os
import signal
import socket
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from nereid.errors import StartupError, Unavailable
from nereid.serving import protocol
from nereid.serving.link import OWNER_VARIABLE, EngineLink
from nereid.serving.owner import kill_with_descendants, signal_when_parent_dies
from nereid.serving.record import Record
from nereid.serving.tritonserver import MODEL_REPOSITORY, tritonserver_command
from nereid.settings import Settings, flag_for

log = logging.getLogger(__name__)

EXIT_SECONDS = 5


def serve(settings: Settings, triton_arguments: list[str], on_ready: Callable[[], None]) -> None:
    """Returns after SIGINT, SIGTERM or SIGHUP. A second signal skips the drain."""
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if stop == signal.SIGINT or signal.getsignal(stop) != signal.SIG_IGN:  # respects nohup
            signal.signal(stop, signal.default_int_handler)
    _check_ports(settings)
    command, environment = tritonserver_command()
    command += _triton_flags(settings) + triton_arguments
    environment |= settings.as_environment() | {OWNER_VARIABLE: str(os.getpid())}

    # The engine goes first, so that a bad model is one message, not one from each of Triton's.
    with suppress(KeyboardInterrupt), closing(_Engine(settings)) as engine:
        for restarts in itertools.count():
            with _triton(command, environment) as triton:
                _await_ready(triton, settings)
                log.info(
                    "ready: gRPC on port %d, HTTP on %d", settings.grpc_port, settings.http_port
                )
                try:
                    if not restarts:
                        on_ready()
                    fault = _watch(triton)
                except KeyboardInterrupt:
                    engine.drain()
                    raise
            if not fault:
                return
            log.error("%s; restarting tritonserver", fault)


def _check_ports(settings: Settings) -> None:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # All held together, which also catches one port given twice.
    with ExitStack() as held:
        for name in ("http_port", "grpc_port", "metrics_port"):
            address = (settings.host, getattr(settings, name))
            try:
                held.enter_context(socket.create_server(address, family=family))
            except OSError as cause:
                raise StartupError(
                    f"cannot listen on {settings.host} port {address[1]} ({flag_for(name)}): "
                    f"{str(cause.strerror).partition(' (')[0]}"
                ) from None


def _triton_flags(settings: Settings) -> list[str]:
    return [
        f"--model-repository={MODEL_REPOSITORY}",
        "--disable-auto-complete-config",
        f"--http-address={settings.host}",
        f"--http-port={settings.http_port}",
        f"--grpc-address={settings.url_host}",
        f"--grpc-port={settings.grpc_port}",
        f"--metrics-address={settings.host}",
        f"--metrics-port={settings.metrics_port}",
        "--log-info=false",
        # Requests are drained by then. Triton would also wait for every open conversation.
        "--exit-timeout-secs=2",
    ]


class _Engine:
    """Keeps an engine alive for as long as the server runs."""

    def __init__(self, settings: Settings) -> None:
        self._drain_seconds = settings.drain_seconds
        self._stopping = False
        self._drained = threading.Event()
        try:
            self._link = EngineLink(settings, os.getpid(), self._on_message)
        except KeyboardInterrupt:
            _kill(psutil.Process().children())
            raise

    def drain(self) -> None:
        """Triton cannot drain an ensemble: once it is stopping, postprocessing takes no chunks."""
        log.info("letting running requests finish; press Ctrl-C again to stop now")
        self._stopping = True
        with suppress(Unavailable):
            self._link.send(protocol.Drain())
            self._drained.wait(self._drain_seconds + EXIT_SECONDS)
            time.sleep(0.5)  # the last responses are still on their way through Triton

    def close(self) -> None:
        self._stopping = True
        self._link.close()
        _kill([self._link.engine_process, *psutil.Process().children()])
        Record(os.getpid()).remove()

    def _on_message(self, message: protocol.Message | None) -> None:
        if self._stopping:
            self._drained.set()
        elif message is None:
            log.error("the engine died; restarting it")


@contextmanager
def _triton(command: list[str], environment: dict[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    shm_prefix = f"nereid_{uuid.uuid4().hex}_"
    triton = subprocess.Popen(
        [*command, f"--backend-config=python,shm-region-prefix-name={shm_prefix}"],
        env=environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        # So that Triton stops even if this process is killed outright.
        preexec_fn=lambda: signal_when_parent_dies(signal.SIGTERM),
    )
    try:
        yield triton
    finally:
        triton.terminate()
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            triton.wait(EXIT_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(triton.pid, signal.SIGKILL)  # its stubs
        triton.wait()
        for region in Path("/dev/shm").glob(shm_prefix + "*"):
            region.unlink(missing_ok=True)


def _await_ready(triton: "subprocess.Popen[bytes]", settings: Settings) -> None:
    while triton.poll() is None:
        connection = HTTPConnection(settings.host, settings.http_port, timeout=1)
        with suppress(OSError, HTTPException), closing(connection):
            connection.request("GET", "/v2/health/ready")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.1)
    raise StartupError(f"tritonserver ended with status {triton.returncode}; its reason is above")


def _watch(triton: "subprocess.Popen[bytes]") -> str | None:
    """Waits until Triton ends or is broken, and says what went wrong."""
    dead: set[int] = set()
    while triton.poll() is None:
        with suppress(subprocess.TimeoutExpired):
            triton.wait(1)
        # Triton does not restart a stub that died, and stays ready. One that it ended, it reaps.
        with suppress(psutil.NoSuchProcess):
            stubs, earlier = psutil.Process(triton.pid).children(), dead
            dead = {stub.pid for stub in stubs if stub.status() == psutil.STATUS_ZOMBIE}
            if dead & earlier:
                return "the process of one of Triton's models died"
    return f"tritonserver died with status {triton.returncode}" if triton.returncode else None


def _kill(processes: list[psutil.Process]) -> None:
    psutil.wait_procs(kill_with_descendants(processes), timeout=EXIT_SECONDS)
