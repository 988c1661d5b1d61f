"""Carries the protocol's messages over a Unix socket."""

import os
import socket
import struct
import threading
from collections import deque
from contextlib import suppress

import msgspec

from nereid.serving.protocol import DECODER, EngineMessage

LENGTH_BYTES = 4
PIECE_BYTES = 1 << 18
MAX_BACKLOG_BYTES = 128 << 20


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
        self.backlog_bytes = 0
        self._arrived = bytearray()  # the part of the next frame that has been read

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def is_full(self) -> bool:
        """Whether the peer has left so much unread that senders must not add to it."""
        return self.backlog_bytes > MAX_BACKLOG_BYTES

    def send(self, message: EngineMessage) -> None:
        """Sends from any thread without blocking, so a stalled peer cannot stall the sender."""
        body = msgspec.msgpack.encode(message)
        frame = len(body).to_bytes(LENGTH_BYTES) + body
        with self._sending:
            if not self._backlog:
                with suppress(BlockingIOError):
                    frame = frame[self._socket.send(frame, socket.MSG_DONTWAIT) :]
                if not frame:
                    return
            self._backlog.append(frame)
            self.backlog_bytes += len(frame)
            if len(self._backlog) == 1:
                threading.Thread(target=self._send_backlog, daemon=True).start()

    def set_receive_timeout(self, microseconds: int) -> None:
        """After this long `receive` raises BlockingIOError. Its next call resumes the message."""
        timeval = struct.pack("ll", 0, microseconds)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)

    def receive(self) -> EngineMessage:
        self._read_until(LENGTH_BYTES)
        self._read_until(LENGTH_BYTES + int.from_bytes(self._arrived[:LENGTH_BYTES]))
        frame, self._arrived = self._arrived, bytearray()
        message: EngineMessage = DECODER.decode(memoryview(frame)[LENGTH_BYTES:])
        return message

    def shutdown(self) -> None:
        """Ends the connection. Another thread may be using it, and then gets an error."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        # Closed only now, or a thread still using the descriptor's number could reach another file.
        self._socket.close()

    def _send_backlog(self) -> None:
        while True:
            with suppress(OSError):  # whoever reads finds the connection closed
                self._socket.sendall(self._backlog[0])
            with self._sending:
                self.backlog_bytes -= len(self._backlog.popleft())
                if not self._backlog:
                    return

    def _read_until(self, size: int) -> None:
        while (missing := size - len(self._arrived)) > 0:
            if not (piece := self._socket.recv(min(missing, PIECE_BYTES))):
                raise EOFError
            self._arrived += piece
