"""An engine's process: `python -m nereid.serving.engine_process LISTENER_FD OWNER_PID REPLICA`."""

import logging
import os
import signal
import sys

from nereid.engine.outputs import Output, Stats
from nereid.engine.startup import start_engine
from nereid.errors import StartupError
from nereid.model.checkpoint import open_checkpoint
from nereid.serving import protocol
from nereid.serving.front import Worker, run_front
from nereid.serving.owner import signal_when_parent_dies
from nereid.settings import Settings

log = logging.getLogger("nereid.serving.engine_process")  # __name__ is __main__


class EngineWorker(Worker):
    def __init__(self, settings: Settings) -> None:
        if settings.replicas > 1:
            # The router's successor needs the device, even if this process is too stuck to leave.
            signal_when_parent_dies(signal.SIGKILL)
        checkpoint = open_checkpoint(settings.model, settings.revision)
        if checkpoint.tokenizer is None:
            raise StartupError(f"cannot serve model {settings.model!r}: it has no tokenizer files")
        self.tokenizer = checkpoint.tokenizer
        replica = int(sys.argv[3])
        self._engine = start_engine(settings, checkpoint, replica=replica, on_broken=_crash)

    def submit(self, request: protocol.Submit) -> None:
        self._engine.submit(request.request_id, request.prompt, request.options)

    def cancel(self, request_id: str) -> None:
        self._engine.cancel(request_id)

    def step(self) -> list[Output]:
        return self._engine.step()

    def patience(self) -> float | None:
        return 0 if self._engine.busy else None

    def stats(self) -> Stats:
        return self._engine.stats()


def _crash(cause: str) -> None:
    """Whoever is attached then fails the running requests, and starts all the ranks again."""
    log.error("%s", cause)
    os._exit(1)


if __name__ == "__main__":
    run_front(EngineWorker)
