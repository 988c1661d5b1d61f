"""A process that `nereid serve` keeps running."""

import logging
import os
import signal
import subprocess
from abc import ABC, abstractmethod
from contextlib import suppress

from nereid.errors import StartupError
from nereid.serving.owner import signal_when_parent_dies
from nereid.serving.watchdog import Backoff, Watchdog
from nereid.settings import Settings
from nereid_client import NereidError

log = logging.getLogger(__name__)


class SupervisedProcess(ABC):
    """Starts a child process, checks its health, and restarts it with a backoff.

    Only the main thread may start it, since to the kernel the starting thread is its parent.
    """

    name: str
    stdout: int | None = None  # descriptors for the child, if not our own
    stderr: int | None = None

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.process: subprocess.Popen[bytes] | None = None
        self.is_up = False  # whether the current process has answered a health check
        self._was_ever_up = False
        self._backoff = Backoff()
        self._watchdog = Watchdog(settings)

    @abstractmethod
    def command(self) -> tuple[list[str], dict[str, str]]:
        """The command line and the environment, made anew for each start."""

    @abstractmethod
    def responds(self) -> bool:
        """One health check. It runs on the watchdog's thread, and may take --stall-seconds."""

    def check(self) -> str | None:
        """A subclass's own reason to restart the process, or None."""
        return None

    def ensure_running(self) -> str | None:
        """Starts or restarts the process if due. Returns what keeps it from serving, or None."""
        try:
            if not self.process and self._backoff.is_due:
                self._start()
            fault = self.process and self._fault(self.process)
        except (StartupError, NereidError) as error:
            fault = str(error)
        if fault:
            self.restart(fault)
        if not self.is_up:
            return f"{self.name} is starting"
        return f"{self.name} does not answer" if self._watchdog.is_late else None

    def restart(self, fault: str) -> None:
        """Stops the process and schedules its next start.

        If it has never been up this raises instead, since the cause is likely a setting.
        """
        self.stop()
        if not self._was_ever_up:
            raise StartupError(fault)
        pause = self._backoff.note_down()
        log.error("%s; restarting %s%s", fault, self.name, f" in {pause:g} s" if pause else "")

    def stop(self, grace_seconds: float = 0) -> None:
        if not (process := self.process):
            return
        self._watchdog.close()
        if grace_seconds > 0:
            process.terminate()
            with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                process.wait(grace_seconds)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the group includes Triton's stubs
        process.wait()
        self.process, self.is_up = None, False

    def _start(self) -> None:
        command, environment = self.command()
        self.process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self.stdout,
            stderr=self.stderr,
            start_new_session=True,  # out of reach of Ctrl-C, so that it can drain
            # So that it stops even if this process is killed outright.
            preexec_fn=lambda: signal_when_parent_dies(signal.SIGTERM),
        )
        self._watchdog = Watchdog(self.settings)
        self._watchdog.start_polling(self.responds)

    def _fault(self, process: "subprocess.Popen[bytes]") -> str | None:
        if self._watchdog.was_fed and not self.is_up:
            self.is_up = self._was_ever_up = True
            self._backoff.note_up()
        if (status := process.poll()) is not None:
            if self.is_up:
                return f"{self.name} died with status {status}"
            return f"{self.name} ended with status {status}; its reason is above"
        self._watchdog.tick()
        # A start takes as long as it takes, because Triton's waits for the engine's.
        if self.is_up and self._watchdog.has_stalled:
            return f"{self.name} has been silent for {self._watchdog.silence:.0f} s"
        return self.check()
