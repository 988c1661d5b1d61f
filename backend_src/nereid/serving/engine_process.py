"""An engine's process: `python -m nereid.serving.engine_process LISTENER_FD OWNER_PID REPLICA`."""

import logging
import os
import signal
import sys

from nereid.engine.lora.adapter import LoraUsage
from nereid.engine.outputs import Details, Output, Stats
from nereid.engine.startup import start_engine
from nereid.errors import InvalidRequest, StartupError
from nereid.model.checkpoint import open_model
from nereid.serving import protocol
from nereid.serving.engine_server import REPORT_SECONDS, Worker, run_engine_server
from nereid.serving.lora_record import LoraRecord
from nereid.serving.owner import signal_when_parent_dies
from nereid.serving.weights_record import WeightsRecord
from nereid.settings import Settings

log = logging.getLogger("nereid.serving.engine_process")  # __name__ is __main__


class EngineWorker(Worker):
    def __init__(self, settings: Settings, record: WeightsRecord) -> None:
        if settings.replicas > 1:
            # A restarted router's replica needs the device, even if this one is too stuck to exit.
            signal_when_parent_dies(signal.SIGKILL)
        checkpoint = open_model(settings)
        if checkpoint.tokenizer is None:
            raise StartupError(f"cannot serve model {settings.model!r}: it has no tokenizer files")
        replica = int(sys.argv[3])
        self._engine = start_engine(settings, checkpoint, replica=replica, on_broken=_crash)
        assert self._engine.tokenizer
        self.batch_size = self._engine.batch_size
        self.tokenizer, self.weights_version = self._engine.tokenizer.data, settings.weights_version
        self._record = record
        self.loras = self._engine.validator.loras
        self._lora_record = LoraRecord(record, self.loras)
        self._answers: list[Output] = []  # to adapter changes, which the next step returns
        self._is_replica = settings.replicas > 1
        self._update: protocol.Update | None = None  # the latest that was submitted
        self._uncommitted: str | None = None  # an update's id, until the router lets it write

    def submit(self, request: protocol.Request) -> None:
        match request:
            case protocol.Submit(request_id, prompt, options, group=group, images=images):
                self._engine.submit(request_id, prompt, options, group, images)
            case protocol.Embed(request_id, prompt, how, group):
                self._engine.embed(request_id, prompt, how, group)
            case protocol.Update(request_id, checkpoint):
                self._record.prepare()
                self._engine.update(request_id, checkpoint.path)
                if not checkpoint.is_unchanged:
                    self._engine.cancel(request_id)
                    raise InvalidRequest("checkpoint: its files are still being written")
                self._update = request
                self._uncommitted = request_id if self._is_replica else None
            case protocol.ChangeLora(request_id, adapter=adapter):
                if adapter:
                    self._engine.lora_slots.check(adapter)
                if not self._is_replica:  # a replica's router keeps the record
                    self._lora_record.apply(request)
                self._answers.append(
                    Output(request_id, details=Details(), weights_version=self.weights_version)
                )

    def commit(self) -> None:
        self._uncommitted = None

    def cancel(self, request_id: str) -> None:
        if request_id == self._uncommitted:
            self._uncommitted = None
        self._engine.cancel(request_id)

    def step(self) -> list[Output]:
        outputs, self._answers = self._answers, []
        if held := self._held_update():
            return [*outputs, Output(held)]
        outputs += self._engine.step()
        for output in outputs:
            if self._update and output.request_id == self._update.request_id and output.details:
                self.weights_version = output.weights_version
                if not self._is_replica:  # a replica's router keeps the record
                    self._record.save(self._update.checkpoint, self.weights_version)
        return [Output(key, began_at=at) for key, at in self._engine.just_begun.items()] + outputs

    def poll_timeout(self) -> float | None:
        if self._held_update():
            return REPORT_SECONDS
        return 0 if self._engine.busy else None

    def stats(self) -> Stats:
        return self._engine.stats()

    def lora_usage(self) -> LoraUsage:
        return self._engine.lora_usage()

    def _held_update(self) -> str | None:
        """The id of an update that only awaits Commit. The engine's next step would write it."""
        is_held = self._uncommitted and not self._engine.has_begun_any
        return self._uncommitted if is_held else None


def _crash(cause: str) -> None:
    """Exits, so that the attached processes fail their requests and restart all the ranks."""
    log.error("%s", cause)
    os._exit(1)


if __name__ == "__main__":
    run_engine_server(EngineWorker)
