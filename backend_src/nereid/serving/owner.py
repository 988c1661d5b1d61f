"""Ends the engine's process with the server that it belongs to, even if that is killed outright."""

import os
import threading
import time
from contextlib import suppress

import psutil


class Owner:
    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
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
