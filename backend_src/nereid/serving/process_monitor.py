"""Finds the processes of a server that are dead or stalled, and that nothing else would notice."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from nereid.serving.link import EngineLink
from nereid.serving.triton_process import TritonProcess
from nereid.serving.watchdog import Watchdog

log = logging.getLogger(__name__)

# Finding a process's children reads all of /proc, so it is done ever less often after a change.
RESCAN_SECONDS = (0.25, 30)
# Triton reaps a stub that it has ended itself. One that died it neither reaps nor restarts.
REAP_SECONDS = 0.5


@dataclass
class _WatchedProcess:
    watchdog: Watchdog
    heartbeat: Path | None  # only a stub has one
    last_beat: int = 0

    def misses_a_beat(self) -> bool:
        if self.heartbeat:
            with suppress(FileNotFoundError):  # it is loading, or needs no engine
                earlier, self.last_beat = self.last_beat, self.heartbeat.stat().st_mtime_ns
                return self.last_beat == earlier
        return False


class ProcessMonitor:
    """Watches every descendant of `nereid serve`, and the heartbeats of Triton's stubs."""

    def __init__(self, triton: TritonProcess, link: EngineLink) -> None:
        self._triton, self._link = triton, link
        self._watched: dict[psutil.Process, _WatchedProcess] = {}
        self._fingerprint: object = None
        self._changed_at = self._rescan_due = 0.0

    def check(self) -> str | None:
        """Kills stalled processes, so that they are restarted. Returns what is wrong, or None."""
        fingerprint = self._triton.process, self._link.engine_process.pid, self._last_new_stub()
        if fingerprint != self._fingerprint or not self._triton.is_up:
            self._fingerprint = fingerprint
            self._note_change()
        if time.monotonic() >= self._rescan_due:
            self._rescan()
        trouble = None
        for process, watched in self._watched.items():
            try:
                trouble = self._examine(process, watched) or trouble
            except psutil.NoSuchProcess:
                self._note_change()
        return trouble

    def _last_new_stub(self) -> int:
        with suppress(FileNotFoundError):
            return self._triton.heartbeats.stat().st_mtime_ns
        return 0

    def _note_change(self) -> None:
        self._changed_at = time.monotonic()
        self._rescan_due = min(self._rescan_due, self._changed_at + RESCAN_SECONDS[0])

    def _rescan(self) -> None:
        # An engine that a stub restarted is an orphan after the next restart of Triton.
        found, engine = psutil.Process().children(recursive=True), self._link.engine_process
        if engine not in found:
            with suppress(psutil.NoSuchProcess):
                found += [engine, *engine.children(recursive=True)]
        heartbeats = {
            stub: self._triton.heartbeats / str(stub.pid) for stub in self._triton.stubs()
        }
        self._watched = {
            each: self._watched.get(each)
            or _WatchedProcess(Watchdog(self._triton.settings), heartbeats.get(each))
            for each in {*found, *heartbeats}
        }
        now, (least, most) = time.monotonic(), RESCAN_SECONDS
        self._rescan_due = now + min(max(now - self._changed_at, least), most)

    def _examine(self, process: psutil.Process, watched: _WatchedProcess) -> str | None:
        status, watchdog = process.status(), watched.watchdog
        is_dead_stub = status == psutil.STATUS_ZOMBIE and watched.heartbeat is not None
        is_stopped = status == psutil.STATUS_STOPPED
        if is_dead_stub or is_stopped or watched.misses_a_beat():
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
