"""Log output for the processes that Nereid starts. A library user configures their own."""

import logging
import os
import select
import threading
import traceback
from collections import deque
from contextlib import suppress
from functools import cache

from nereid.errors import NereidError

log = logging.getLogger(__name__)

MAX_BACKLOG_BYTES = 1 << 20
FLUSH_SECONDS = 1


class LogWriter:
    """Writes on a thread, so that a reader who stops reading costs lines and blocks no caller."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._changed = threading.Condition()
        self._backlog: deque[bytes] = deque()
        self._size = self._dropped = self._unannounced = 0
        self._is_stuck = False
        threading.Thread(target=self._run, daemon=True).start()

    def write(self, line: bytes) -> None:
        with self._changed:
            if self._size > MAX_BACKLOG_BYTES:
                self._dropped += 1
                self._unannounced += 1
                return
            if count := self._unannounced:
                line = b"nereid: %d lines were dropped, as the log was not read\n%b" % (count, line)
            self._backlog.append(line)
            self._size, self._unannounced = self._size + len(line), 0
            self._changed.notify_all()

    def flush(self) -> None:
        """Waits a moment for the backlog to be written, unless that was in vain the last time."""
        with self._changed:
            if not self._is_stuck:
                self._is_stuck = not self._changed.wait_for(lambda: not self._size, FLUSH_SECONDS)

    def take_dropped(self) -> int:
        """How many lines were dropped since the last call."""
        with self._changed:
            count, self._dropped = self._dropped, 0
        return count

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                rest = line = self._backlog.popleft()
            with suppress(OSError):  # the reader has gone, or the disk is full
                while rest:
                    try:
                        rest = rest[os.write(self._descriptor, rest) :]
                    except BlockingIOError:  # whoever shares the pipe may have set that mode
                        select.select([], [self._descriptor], [])
            with self._changed:
                self._size -= len(line)
                self._is_stuck &= bool(self._size)
                self._changed.notify_all()


@cache
def stderr_writer() -> LogWriter:
    return LogWriter(2)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            stderr_writer().write(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except Exception:
            self.handleError(record)
        if record.levelno >= logging.WARNING:  # it may be the process's last word
            self.flush()

    def flush(self) -> None:
        stderr_writer().flush()


def log_to_stderr() -> None:
    form = "%(asctime)s nereid: %(message)s"
    logging.basicConfig(format=form, datefmt="%H:%M:%S", handlers=[_StderrHandler()])
    logging.getLogger("nereid").setLevel(logging.INFO)


def without_message(error: BaseException) -> str:
    """An error's type and traceback, for the log. Its message might quote a request."""
    return f"{type(error).__name__} at\n{''.join(traceback.format_tb(error.__traceback__))}"


def as_request_error(error: Exception) -> NereidError:
    """The error to end a request with. One that is not ours is a fault, and is logged."""
    if isinstance(error, NereidError):
        return error
    log.error("a request failed in the server: %s", without_message(error))
    return NereidError(f"the server failed: {type(error).__name__}: {error!s:.300}")
