"""Carries a child's output to ours, so that a log that nobody reads cannot block the child."""

import os
import threading
from collections.abc import Callable

from nereid.logs import FLUSH_SECONDS, LogWriter

MAX_LINE_BYTES = 64 << 10


class LogRelay:
    def __init__(self, writer: LogWriter, is_noise: Callable[[bytes], object]) -> None:
        self._writer, self._is_noise = writer, is_noise
        source, self.descriptor = os.pipe()  # the second is for children to write to
        self._thread = threading.Thread(target=self._run, args=[source], daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Passes on the last words of children that have ended."""
        os.close(self.descriptor)
        self._thread.join(FLUSH_SECONDS)
        self._writer.flush()

    def _run(self, source: int) -> None:
        with os.fdopen(source, "rb") as pipe:
            while line := pipe.readline(MAX_LINE_BYTES):
                if not self._is_noise(line):
                    self._writer.write(line)
