"""Runs each step in its own shape."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nereid.engine.runners.base import Runner, to_host
from nereid.engine.runners.batches import make_batch, page_copies
from nereid.engine.scheduler import Segment
from nereid.model.network import Network


class DynamicRunner(Runner):
    def __init__(self, decoder: Network, page_count: int, taps: tuple[int, ...] = ()) -> None:
        super().__init__(page_count)
        self._decoder, self._ops = decoder, decoder.ops
        self.windows = tuple(window for window, _ in decoder.spec.tables)
        self.cache = decoder.kv_cache(page_count + 1)
        self._forward = decoder.capture(partial(decoder.forward, cache=self.cache, taps=taps))

    def submit(self, segments: list[Segment]) -> list[Tensor]:
        self.move(page_copies(segments))
        self._states = self._forward(make_batch(segments, self._ops.device))
        return self._states

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        states = self._states[0]
        wanted = states if len(rows) == len(states) else states[list(rows)]
        return to_host(self._decoder.logits(wanted))

    def states(self, rows: range) -> NDArray[np.float32]:
        return to_host(self._states[0][rows.start : rows.stop])

    def move(self, moves: list[tuple[int, int]]) -> None:
        if moves:
            self._decoder.move(self.cache, moves)
