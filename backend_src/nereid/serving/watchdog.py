"""Tells a process that has stalled from one that is busy, and spaces out restarts."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nereid.settings import Settings

LONGEST_PAUSE_SECONDS = 15
STABLE_SECONDS = 30


def beat_seconds(settings: Settings) -> float:
    """How often a healthy part gives a sign of life."""
    return min(5, settings.stall_seconds / 8)


class Watchdog:
    """Measures how long a process has been silent. Call `tick` at least once a beat."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._closed = threading.Event()
        self._ticked_at = time.monotonic()
        self.silence, self.was_fed = 0.0, False

    @property
    def is_late(self) -> bool:
        """Whether the process should get no new requests, though it may yet come back."""
        return self.silence > self._settings.stall_seconds / 2

    @property
    def has_stalled(self) -> bool:
        return self.silence > self._settings.stall_seconds

    def feed(self) -> None:
        self.silence, self._ticked_at, self.was_fed = 0, time.monotonic(), True

    def tick(self) -> None:
        now = time.monotonic()
        # A watcher that was itself stopped or suspended has not listened for all that time.
        self.silence += min(now - self._ticked_at, 1.5 * max(1, beat_seconds(self._settings)))
        self._ticked_at = now

    def start_polling(self, responds: Callable[[], bool]) -> None:
        """Repeats a health check on a thread, so a slow answer still counts and blocks nothing."""

        def ask() -> None:
            while not self._closed.wait(beat_seconds(self._settings) if self.was_fed else 0.1):
                if responds():
                    self.feed()

        threading.Thread(target=ask, daemon=True).start()

    def close(self) -> None:
        self._closed.set()


class Heartbeat:
    """A file that a stub keeps touching, to show `nereid serve` that it is not stuck.

    Work that must not hang runs in `with heartbeat:`. While one such block lasts from beat to beat,
    the file is not touched.
    """

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._work: dict[int, object] = {}  # by thread
        self._work_at_last_beat: set[object] = set()

    def __enter__(self) -> None:
        self._work[threading.get_ident()] = object()

    def __exit__(self, *exception: object) -> None:
        self._work.pop(threading.get_ident(), None)

    def beat(self) -> None:
        earlier, self._work_at_last_beat = self._work_at_last_beat, set(self._work.copy().values())
        is_stuck = bool(earlier & self._work_at_last_beat)
        if self._file and not is_stuck:
            with suppress(OSError):  # the folder goes first when the server stops
                self._file.touch()


class Backoff:
    """Times restarts: at once after a stable run, and ever later for a process that keeps dying."""

    def __init__(self) -> None:
        self._next_pause = 0.0
        self._due = self._up_since = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def note_up(self) -> None:
        self._up_since = time.monotonic()

    def note_down(self) -> float:
        """Notes a death, and returns the seconds until the next start is due."""
        now = time.monotonic()
        was_stable = self._up_since and now - self._up_since > STABLE_SECONDS
        pause = 0 if was_stable else self._next_pause
        self._next_pause = min(max(2 * pause, 0.5), LONGEST_PAUSE_SECONDS)
        self._due, self._up_since = now + pause, 0
        return pause
