"""Carries the protocol's messages over a Unix socket."""

import os
import socket
import struct
import threading
from collections import deque
from contextlib import suppress

import msgspec

from nereid.serving.protocol import DECODER, Message

LENGTH_BYTES = 4


class Channel:
    """One end of a connection. A peer that has gone raises OSError or EOFError."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        # An abstract socket has no file permissions, so each end checks who the other is.
        credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.peer_pid, user, _ = struct.unpack("iII", credentials)
        if user != os.geteuid():
            raise PermissionError(f"the other end of the engine's socket belongs to user {user}")
        self._sending = threading.Lock()
        self._backlog: deque[bytes] = deque()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message) -> None:
        """For any thread. It never waits, so a stalled peer cannot make the sender look stalled."""
        body = msgspec.msgpack.encode(message)
        frame = len(body).to_bytes(LENGTH_BYTES) + body
        with self._sending:
            if not self._backlog:
                with suppress(BlockingIOError):
                    frame = frame[self._socket.send(frame, socket.MSG_DONTWAIT) :]
                if not frame:
                    return
            self._backlog.append(frame)
            if len(self._backlog) == 1:
                threading.Thread(target=self._send_backlog, daemon=True).start()

    def receive(self) -> Message:
        message: Message = DECODER.decode(self._read(int.from_bytes(self._read(LENGTH_BYTES))))
        return message

    def hang_up(self) -> None:
        """Safe while another thread uses the channel, which then gets an error."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        # Not sooner, or a thread that still uses the descriptor could meet its next owner.
        self._socket.close()

    def _send_backlog(self) -> None:
        while True:
            with suppress(OSError):  # whoever reads finds the connection closed
                self._socket.sendall(self._backlog[0])
            with self._sending:
                self._backlog.popleft()
                if not self._backlog:
                    return

    def _read(self, size: int) -> bytearray:
        missing = memoryview(data := bytearray(size))
        while missing:
            if not (count := self._socket.recv_into(missing)):
                raise EOFError
            missing = missing[count:]
        return data
