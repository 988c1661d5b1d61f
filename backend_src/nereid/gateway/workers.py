"""Runs the gateway as several processes that accept from one listener, and fail as one."""

import mmap
import multiprocessing
import os
import signal
import socket
from collections.abc import Callable
from multiprocessing.connection import wait

import numpy as np

from nereid.errors import NereidError

CHECK_SECONDS = 0.5


class Workers:
    """Forks the workers and watches them. Any `SharedCounts` must be made before `run`."""

    def __init__(self, count: int = 1) -> None:
        self.count, self.own_index = count, 0
        self._parent = os.getpid()
        self._beats, self._stop_signals = SharedCounts(self, 1), SharedCounts(self, 1)

    def beat(self) -> bool:
        """Each worker calls this often, to show that it lives. False once it should drain."""
        self._beats.add(0, 1)
        return not self._stop_signals.total() and self._parent in (os.getpid(), os.getppid())

    def run(self, work: Callable[[], None], listener: socket.socket, stall_seconds: float) -> None:
        """Runs `work` in each worker until they have drained. A single one is not forked."""
        # A single worker needs the handler too, as uvicorn raises the signal again after draining.
        signal.signal(signal.SIGTERM, self._note_stop_signal)
        if self.count == 1:
            work()
            return
        signal.signal(signal.SIGINT, self._note_stop_signal)
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=self._work, args=(n, work)) for n in range(self.count)]
        for process in processes:
            process.start()
        listener.close()  # or connections would queue at it while the workers drain
        has_failed = self._watch([process.sentinel for process in processes], stall_seconds)
        for process in processes:
            if has_failed:
                process.kill()
            process.join()
        if has_failed:
            raise NereidError("one of the gateway's workers died or stalled")

    def _watch(self, sentinels: list[int], stall_seconds: float) -> bool:
        """Waits for a signal to stop, and returns whether a worker failed before one came."""
        # Silence is counted in checks, so that a machine that was suspended blames nobody.
        beats, silence = self._beats.rows.copy(), np.zeros((self.count, 1))
        while not self._stop_signals.total():
            if wait(sentinels, CHECK_SECONDS) or silence.max() > stall_seconds:
                return not self._stop_signals.total()
            earlier, beats = beats, self._beats.rows.copy()
            silence = (silence + CHECK_SECONDS) * (beats == earlier)
        return False

    def _note_stop_signal(self, *_: object) -> None:
        self._stop_signals.add(0, 1)

    def _work(self, index: int, work: Callable[[], None]) -> None:
        self.own_index = index
        work()


class SharedCounts:
    """Counts that all workers add to. Each writes only its own row, so none waits for another."""

    def __init__(self, workers: Workers, columns: int) -> None:
        self._workers = workers
        memory = mmap.mmap(-1, 8 * workers.count * columns)
        self.rows = np.frombuffer(memory, np.int64).reshape(workers.count, columns)

    def add(self, column: int, amount: int) -> None:
        self.rows[self._workers.own_index, column] += amount

    def total(self, last_column: int = 0) -> int:
        """The sum over all workers of the columns from 0 through `last_column`."""
        return int(self.rows[:, : last_column + 1].sum())
