"""Listens, bounds what a connection may cost, and drains on SIGTERM."""

import asyncio
import logging
import math
import resource
import socket
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from nereid.cgroups import one_for_every
from nereid.errors import StartupError
from nereid.gateway.app import make_app
from nereid.gateway.workers import Workers
from nereid.logs import log_to_stderr
from nereid.processes import collect_garbage_seldom
from nereid.settings import Settings

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 64 << 10
TICK_SECONDS = 0.5
# uvloop accepts one connection for each listener in a turn of the loop, and streams slow those.
# With copies of the listener a burst is let in, or refused, many times as fast.
LISTENER_COPIES = 32
# Python's own, but for the last: with its 10, several full collections pause a burst of requests.
COLLECTION_THRESHOLDS = 700, 10, 100


class HeaderTimeoutProtocol(H11Protocol):
    """Closes a connection that sends no request's headers in time. uvicorn would wait for ever.

    It builds on h11, because uvicorn's other parser, httptools, loses the body of a request that
    offers to upgrade to HTTP/2.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle and not self.cycle.response_complete:
            self._timer.cancel()

    def on_response_complete(self) -> None:
        if not self.transport.is_closing():
            self._await_request()
        super().on_response_complete()  # which may begin the next request

    def _should_upgrade(self) -> bool:
        return False  # uvicorn would log two warnings for each offer to upgrade

    def _await_request(self) -> None:
        # Any byte stops uvicorn's own timer, even one more of a body that was refused.
        self._timer = self.loop.call_later(self.timeout_keep_alive, self.transport.close)


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, workers: Workers) -> None:
        super().__init__(config)
        self._workers = workers

    async def main_loop(self) -> None:
        """Ticks less often than uvicorn's ten times a second, to set the date and see signals."""
        while self._workers.beat() and not await self.on_tick(0):
            await asyncio.sleep(TICK_SECONDS)


def serve(settings: Settings, announces: bool = True) -> None:
    # The usual 1024 open files are fewer than the requests that the engine lets wait.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    drain: Any = settings.drain_seconds  # uvicorn declares whole seconds, and takes any
    workers = Workers(settings.gateway_workers or one_for_every(4, most=8))
    config = uvicorn.Config(
        make_app(settings, workers),
        http=HeaderTimeoutProtocol,
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=math.ceil(settings.client_timeout_seconds),
        timeout_graceful_shutdown=drain,
        ssl_certfile=settings.api_cert,
        ssl_keyfile=settings.api_cert_key,
    )
    try:
        config.load()
    except OSError as cause:
        raise StartupError(f"api_cert: cannot use {settings.api_cert}: {cause}") from None

    def work() -> None:
        log_to_stderr()  # its thread would not survive a fork
        if announces and not workers.own_index:
            scheme = "https" if settings.api_cert else "http"
            address = f"{scheme}://{settings.url_host}:{settings.api_port}"
            log.info("the gateway listens at %s", address)
        collect_garbage_seldom(COLLECTION_THRESHOLDS)
        copies = [listener.dup() for _ in range(LISTENER_COPIES // workers.count)]
        Server(config, workers).run([listener, *copies])

    with _listener(settings) as listener:
        workers.run(work, listener, settings.stall_seconds)


def _listener(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.api_port), family=family)
    except OSError as cause:
        raise StartupError(f"the gateway cannot listen on --api-port: {cause.strerror}") from None
    # The kernel then drops a client that has stopped reading, or vanished, and we hear of it.
    milliseconds = math.ceil(1000 * settings.client_timeout_seconds)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
