"""What ranks tell each other. Activations go through torch.distributed instead."""

import os
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from multiprocessing.connection import Connection
from typing import Any

import msgspec
from msgspec import Struct

from nereid.engine.images.prompt import ImageRun
from nereid.engine.sequence import Segment
from nereid.settings import Settings

# A host that has vanished closes nothing, so silence must end the connection: after 25 s.
KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}
MAX_MESSAGE_BYTES = 1 << 28


class RankMessage(Struct, tag=True, array_like=True):
    pass


class Hello(RankMessage):
    """Rank 0's first message. Every rank runs on the settings in it."""

    settings: Settings
    replica: int
    store_port: int


class Number(RankMessage):
    value: int


class Failed(RankMessage):
    reason: str


class Step(RankMessage):
    """Each segment's fields by name. Only rank 0 sees tokens, so the others get their count."""

    fields: list[dict[str, Any]]

    @classmethod
    def of(cls, segments: list[Segment]) -> "Step":
        names = [field.name for field in fields(Segment) if field.name != "sequence"]
        return cls(
            [{n: getattr(s, n) for n in names} | {"tokens": len(s.tokens)} for s in segments]
        )

    def segments(self) -> list[Segment]:
        segments = [replace(Segment(**each), tokens=[0] * each["tokens"]) for each in self.fields]
        for segment in segments:
            segment.image_runs = list(map(ImageRun._make, segment.image_runs))
        return segments


class Move(RankMessage):
    table: int
    moves: list[tuple[int, int]]


class Warm(RankMessage):
    shape: int


class DummyStep(RankMessage):
    rows: int


class PlanUpdate(RankMessage):
    """Asks a rank to check new weights, and to answer."""

    path: str


class WriteUpdate(RankMessage):
    """Tells a rank to write the weights that it last checked."""


class WriteLora(RankMessage):
    """Asks a rank to write an adapter's next matrix, and to answer. Matrix 0 begins an adapter."""

    slot: int
    path: str
    matrix: int


class Idle(RankMessage):
    pass


_DECODER = msgspec.msgpack.Decoder(
    Hello
    | Number
    | Failed
    | Step
    | Move
    | Warm
    | DummyStep
    | PlanUpdate
    | WriteUpdate
    | WriteLora
    | Idle
)


class Wire:
    """A connection to another rank. If that has gone, its methods raise OSError or EOFError."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        self.address = ""  # of this end
        if connected.family != socket.AF_UNIX:
            self.address = connected.getsockname()[0]
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (KEEPALIVE | {socket.TCP_NODELAY: 1}).items():
                connected.setsockopt(socket.IPPROTO_TCP, option, value)
        self._socket, self._is_closed = connected, False
        self._frames: Connection[Any, Any] = Connection(os.dup(connected.fileno()))

    def send(self, message: RankMessage) -> None:
        self._frames.send_bytes(msgspec.msgpack.encode(message))

    def receive(self, seconds: float | None = None) -> RankMessage:
        if not self._frames.poll(seconds):
            raise TimeoutError
        message: RankMessage = _DECODER.decode(self._frames.recv_bytes(MAX_MESSAGE_BYTES))
        return message

    def when_broken(self, act: Callable[[], object]) -> None:
        """Calls `act` from a thread if the peer goes, since a collective could wait for ever."""

        def watch() -> None:
            poll = select.poll()
            poll.register(self._frames, select.POLLRDHUP)
            poll.poll()
            if not self._is_closed:
                act()

        threading.Thread(target=watch, daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
