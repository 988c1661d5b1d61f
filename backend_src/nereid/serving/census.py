"""Finds the processes of a server that are dead or stalled, and that nothing else would notice."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from nereid.serving.link import EngineLink
from nereid.serving.triton_child import Triton
from nereid.serving.watchdog import Watchdog

log = logging.getLogger(__name__)

# Finding a process's children reads all of /proc, so it is done ever less often after a change.
RECOUNT_SECONDS = (0.25, 30)
# Triton reaps a stub that it has ended itself. One that died it neither reaps nor restarts.
REAP_SECONDS = 0.5


@dataclass
class _Member:
    watchdog: Watchdog
    heartbeat: Path | None  # a stub's
    last_beat: int = 0

    def misses_a_beat(self) -> bool:
        if self.heartbeat:
            with suppress(FileNotFoundError):  # it is loading, or needs no engine
                earlier, self.last_beat = self.last_beat, self.heartbeat.stat().st_mtime_ns
                return self.last_beat == earlier
        return False


class Census:
    def __init__(self, triton: Triton, link: EngineLink) -> None:
        self._triton, self._link = triton, link
        self._members: dict[psutil.Process, _Member] = {}
        self._landmarks: object = None
        self._changed_at = self._recount_due = 0.0

    def take(self) -> str | None:
        """Kills what has stalled, for its keeper to restart. Says what is wrong, if anything."""
        landmarks = self._triton.process, self._link.engine_process.pid, self._last_new_stub()
        if landmarks != self._landmarks or not self._triton.is_up:
            self._landmarks = landmarks
            self._note_change()
        if time.monotonic() >= self._recount_due:
            self._recount()
        trouble = None
        for process, member in self._members.items():
            try:
                trouble = self._examine(process, member) or trouble
            except psutil.NoSuchProcess:
                self._note_change()
        return trouble

    def _last_new_stub(self) -> int:
        with suppress(FileNotFoundError):
            return self._triton.heartbeats.stat().st_mtime_ns
        return 0

    def _note_change(self) -> None:
        self._changed_at = time.monotonic()
        self._recount_due = min(self._recount_due, self._changed_at + RECOUNT_SECONDS[0])

    def _recount(self) -> None:
        # An engine that a stub restarted is an orphan after the next restart of Triton.
        found, engine = psutil.Process().children(recursive=True), self._link.engine_process
        if engine not in found:
            with suppress(psutil.NoSuchProcess):
                found += [engine, *engine.children(recursive=True)]
        hearts = {stub: self._triton.heartbeats / str(stub.pid) for stub in self._triton.stubs()}
        self._members = {
            each: self._members.get(each)
            or _Member(Watchdog(self._triton.settings), hearts.get(each))
            for each in {*found, *hearts}
        }
        now, (least, most) = time.monotonic(), RECOUNT_SECONDS
        self._recount_due = now + min(max(now - self._changed_at, least), most)

    def _examine(self, process: psutil.Process, member: _Member) -> str | None:
        status, watchdog = process.status(), member.watchdog
        is_dead_stub = status == psutil.STATUS_ZOMBIE and member.heartbeat is not None
        is_stopped = status == psutil.STATUS_STOPPED
        if is_dead_stub or is_stopped or member.misses_a_beat():
            watchdog.tick()
        else:
            watchdog.feed()
        if is_dead_stub and watchdog.silence > REAP_SECONDS and self._triton.is_up:
            self._triton.restart("the process of one of Triton's models died")
        elif watchdog.has_stalled:
            log.error(
                "process %d has stalled for %.0f s; killing it", process.pid, watchdog.silence
            )
            process.kill()
        if is_stopped or watchdog.is_late:
            return f"process {process.pid} is {'stopped' if is_stopped else 'silent'}"
        return None
