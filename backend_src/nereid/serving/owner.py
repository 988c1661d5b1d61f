"""Ends processes along with their owner or parent, even if that is killed outright."""

import ctypes
import os
import signal
import threading
import time
from contextlib import suppress

import psutil

PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl  # now, because a lookup is not safe between fork and exec


class OwnerWatcher:
    """Polls the server's process. When that is gone, it kills its stubs and exits."""

    def __init__(self, pid: int) -> None:
        try:
            self._process = psutil.Process(pid)
        except psutil.NoSuchProcess:
            os._exit(0)
        self._stubs: list[psutil.Process] = []
        threading.Thread(target=self._watch, daemon=True).start()

    def note_attached(self, pid: int) -> None:
        with suppress(psutil.NoSuchProcess):
            if (attached := psutil.Process(pid)).ppid() == self._process.pid:
                self._stubs = [*filter(psutil.Process.is_running, self._stubs), attached]

    def _watch(self) -> None:
        with suppress(psutil.NoSuchProcess):
            while self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        # A stub that was calling Triton when it died waits for ever, holding its GIL.
        for stub in self._stubs:
            with suppress(psutil.NoSuchProcess):
                stub.kill()
        os._exit(0)


def signal_when_parent_dies(which: signal.Signals) -> None:
    """Has the kernel signal this process when the thread that started it ends."""
    _prctl(PR_SET_PDEATHSIG, which)


def kill_with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Kills parents first, so that none restarts a child. Returns all that it killed."""
    doomed = list(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            doomed += process.children(recursive=True)
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return doomed
