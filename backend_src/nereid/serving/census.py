"""Finds the processes of a server that are dead or stalled, and that nothing else would notice."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from nereid.serving.link import EngineLink
from nereid.serving.triton_child import Triton
from nereid.serving.watchdog import Watchdog

log = logging.getLogger(__name__)

# Finding a process's children reads all of /proc.
RECOUNT_SECONDS = 5
# Triton reaps a stub that it has ended itself. One that died it neither reaps nor restarts.
REAP_SECONDS = 0.5


@dataclass
class _Member:
    watchdog: Watchdog
    last_beat: int = 0


class Census:
    def __init__(self, triton: Triton, link: EngineLink) -> None:
        self._triton, self._link = triton, link
        self._members: dict[psutil.Process, _Member] = {}
        self._stubs: list[psutil.Process] = []
        self._recount_due, self._counted_for = 0.0, triton.process

    def take(self) -> str | None:
        """Kills what has stalled, for its keeper to restart. Says what is wrong, if anything."""
        if time.monotonic() > self._recount_due or self._triton.process is not self._counted_for:
            self._recount()
        trouble = None
        for process, member in self._members.items():
            with suppress(psutil.NoSuchProcess):
                trouble = self._examine(process, member) or trouble
        return trouble

    def _recount(self) -> None:
        # An engine that a stub restarted is an orphan after the next restart of Triton.
        found, engine = psutil.Process().children(recursive=True), self._link.engine_process
        if engine not in found:
            with suppress(psutil.NoSuchProcess):
                found += [engine, *engine.children(recursive=True)]
        self._stubs, self._counted_for = self._triton.stubs(), self._triton.process
        self._members = {
            each: self._members.get(each) or _Member(Watchdog(self._triton.settings))
            for each in {*found, *self._stubs}
        }
        seconds = RECOUNT_SECONDS if self._triton.is_up else RECOUNT_SECONDS / 20
        self._recount_due = time.monotonic() + seconds

    def _examine(self, process: psutil.Process, member: _Member) -> str | None:
        status, watchdog = process.status(), member.watchdog
        is_dead_stub = status == psutil.STATUS_ZOMBIE and process in self._stubs
        is_stopped = status == psutil.STATUS_STOPPED
        if is_dead_stub or is_stopped or self._misses_a_beat(process, member):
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

    def _misses_a_beat(self, process: psutil.Process, member: _Member) -> bool:
        if process in self._stubs:
            with suppress(FileNotFoundError):  # it is loading, or needs no engine
                beat = (self._triton.heartbeats / str(process.pid)).stat().st_mtime_ns
                earlier, member.last_beat = member.last_beat, beat
                return beat == earlier
        return False
