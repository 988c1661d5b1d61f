"""The messages between the engine's process and those attached to it, and their socket."""

import os
import socket
import struct
import uuid
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import msgspec
from msgspec import Struct

from nereid.engine.outputs import Output, Stats
from nereid.options import EmbeddingOptions, Options
from nereid.serving.update_folder import Pinned
from nereid.text.tokenizer import TokenizerData

BEHIND_SECONDS = 0.1  # for which a Behind holds back chunks


class Message(Struct, tag=True, array_like=True):
    pass


class Subscribe(Message):
    """To the engine: this process submits requests, so it hears of every cancellation."""


class Submit(Message):
    request_id: str
    prompt: list[int]
    options: Options
    conversation: str = ""  # the same for all of its turns


class Embed(Message):
    request_id: str
    prompt: list[int]
    options: EmbeddingOptions


class Update(Message):
    """A replica answers with an empty output when it could write, and then waits for Commit."""

    request_id: str
    checkpoint: Pinned


class Commit(Message):
    pass


class Cancel(Message):
    request_id: str


class Drain(Message):
    """To the engine: refuse new requests, and answer with Drained when the rest have ended."""


class Ping(Message):
    """To the engine, which answers between steps."""


class Behind(Message):
    """From postprocessing, by way of the engine, to every subscriber: chunks are piling up."""


class Pong(Message):
    is_serving: bool


class Ready(Message):
    """The engine's first message, unless that is Failed."""

    pid: int
    tokenizer: TokenizerData


class Failed(Message):
    reason: str


class Progress(Message):
    """Sent after every step to each process with requests, if only to show that steps happen."""

    outputs: list[Output]


class Report(Message):
    """Sent to one subscriber. Totals are increases since the last report."""

    stats: Stats
    weights_version: int
    is_first: bool  # of this process


class Drained(Message):
    pass


Request = Submit | Embed | Update
_ToEngine = Request | Subscribe | Commit | Cancel | Drain | Ping | Behind
_FromEngine = Ready | Failed | Progress | Report | Drained | Pong
_DECODER = msgspec.msgpack.Decoder(_ToEngine | _FromEngine)


def new_id() -> str:
    """Triton's request ids may be empty or repeated."""
    return uuid.uuid4().hex


class Channel:
    """One end of a connection. A peer that has gone raises OSError or EOFError."""

    def __init__(self, connected: socket.socket) -> None:
        # An abstract socket has no file permissions, so each end checks who the other is.
        credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.peer_pid, user, _ = struct.unpack("iII", credentials)
        if user != os.geteuid():
            connected.close()
            raise PermissionError(f"the other end of the engine's socket belongs to user {user}")
        self._socket = connected
        self._frames: Connection[Any, Any] = Connection(os.dup(connected.fileno()))

    def fileno(self) -> int:
        return self._frames.fileno()

    def send(self, message: Message) -> None:
        self._frames.send_bytes(msgspec.msgpack.encode(message))

    def receive(self) -> Message:
        message: Message = _DECODER.decode(self._frames.recv_bytes())
        return message

    def hang_up(self) -> None:
        """Safe while another thread uses the channel, which then gets an error."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
