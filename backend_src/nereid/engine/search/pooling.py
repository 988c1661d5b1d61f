"""A request for a text's final hidden states, pooled into one vector. It generates nothing."""

import numpy as np
from numpy.typing import NDArray

from nereid.engine.outputs import Output
from nereid.engine.scheduler import Scheduler
from nereid.engine.search.branch import Branch
from nereid.engine.search.generation import Generation
from nereid.errors import NereidError


class Pooling(Generation):
    def __init__(self, root: Branch, scheduler: Scheduler[Branch]) -> None:
        super().__init__(root, scheduler)
        assert self.request.embedding
        self._how = self.request.embedding
        self._total, self._count = np.zeros(()), 0
        if self._how.pooling == "mean":
            root.outputs_from, root.needs_all_outputs = 0, True

    def pool(self, branch: Branch, states: NDArray[np.float32], is_last: bool) -> list[Output]:
        # The sum is in float64, so that it does not show where the prompt was cut into chunks.
        self._total = self._total + states.sum(0, dtype=np.float64)
        self._count += len(states)
        if not is_last:
            return []
        vector = self._total / self._count
        if not np.isfinite(vector).all():
            raise NereidError("the model's states are not finite")
        if self._how.normalize:
            vector /= np.linalg.norm(vector) or 1
        branch.has_ended = True
        return [Output(self.request_id, embedding=vector.astype(np.float32).tobytes())]
