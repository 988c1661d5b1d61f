"""Replaces the weights between requests: none ever sees two versions."""

import time
from collections.abc import Callable, Iterator

from torch import Tensor

from nereid.engine.outputs import Details, Output
from nereid.engine.scheduler import Scheduler
from nereid.engine.search.branch import Branch
from nereid.errors import NereidError, Overloaded
from nereid.settings import Settings

NewWeights = str | dict[str, Tensor]
# Calling it checks new weights. Iterating over the result writes them, a little at a time.
UpdatePlanner = Callable[[NewWeights], Iterator[None]]

# Between these stretches of writing, the engine's process shows that it is alive.
WRITING_SECONDS = 0.2


class WeightUpdater:
    def __init__(
        self, settings: Settings, scheduler: Scheduler[Branch], plan: UpdatePlanner
    ) -> None:
        self.version = settings.weights_version
        self.request_id: str | None = None  # of the update that is under way
        self._patience, self._scheduler, self._plan = settings.update_wait_seconds, scheduler, plan
        self._writes: Iterator[None] = iter(())
        self._deadline = 0.0  # by when the running requests must have ended
        self._is_writing = False
        self._is_spoiled = False  # a write raised, and left a mix of two versions

    def begin(self, request_id: str, weights: NewWeights) -> None:
        if self.request_id is not None:
            raise Overloaded("another update of the weights is under way")
        self._writes = self._plan(weights)
        self.request_id, self._deadline = request_id, time.monotonic() + self._patience
        self._scheduler.admits_new = False

    def cancel(self, request_id: str) -> None:
        """Gives up the update, unless writing has begun."""
        if request_id == self.request_id and not self._is_writing:
            self._end()

    def advance(self) -> list[Output]:
        if self._is_spoiled:
            raise NereidError("an update failed halfway, so the model must be loaded again")
        if (request_id := self.request_id) is None:
            return []
        if self._scheduler.has_begun_any():
            if time.monotonic() < self._deadline:
                return []
            self._end()
            reason = f"requests were still running after {self._patience:g} s, so nothing changed"
            return [Output.failure(request_id, Overloaded(reason))]
        self._is_writing = self._is_spoiled = True
        pause = time.monotonic() + WRITING_SECONDS
        is_unfinished = any(time.monotonic() > pause for _ in self._writes)
        self._is_spoiled = False
        if is_unfinished:
            return []
        self._scheduler.start_over()
        self._end()
        self.version += 1
        return [Output(request_id, details=Details())]

    def _end(self) -> None:
        self.request_id, self._is_writing, self._writes = None, False, iter(())
        self._scheduler.admits_new = True
