"""Runs each step in its own shape."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nereid.engine.runners.base import Runner, to_host
from nereid.engine.runners.batches import make_batch, page_copies
from nereid.engine.runners.images import first_image_position, load_image_rows
from nereid.engine.sequence import Segment
from nereid.model.lora.buffers import LoraBuffers
from nereid.model.network import Network
from nereid.ops.interface import Batch

# A step of up to this many rows computes its logits in the same call. The weights push Python out
# of a CPU's caches, so a second call would cost more than copying these rows of logits does.
FEW_ROWS = 8


class DynamicRunner(Runner):
    def __init__(
        self,
        decoder: Network,
        page_count: int,
        taps: tuple[int, ...] = (),
        state_count: int = 0,
        lora: LoraBuffers | None = None,
    ) -> None:
        super().__init__(page_count, state_count)
        self._decoder, self._ops, self.lora = decoder, decoder.ops, lora
        self.windows = decoder.spec.cache.windows
        self.cache = decoder.make_cache(page_count + 1, state_count + 1)
        forward = partial(decoder.forward, cache=self.cache, taps=taps)

        def with_logits(batch: Batch) -> list[Tensor]:
            states = forward(batch)
            return [*states, decoder.logits(states[0])]

        self._forward, self._with_logits = decoder.capture(forward), decoder.capture(with_logits)
        self._few_rows = 0 if decoder.spec.logit_softcap else FEW_ROWS  # capping is not an op
        self._states: list[Tensor] = []
        self._logits: Tensor | None = None

    def submit(self, segments: list[Segment]) -> list[Tensor]:
        for table, moves in page_copies(segments).items():
            self.move(table, moves)
        load_image_rows(self._decoder, segments)
        batch = make_batch(segments, self._ops.device, first_image_position(self._decoder))
        if batch.output_rows.shape[0] == batch.tokens.shape[0] <= self._few_rows:
            *self._states, self._logits = self._with_logits(batch)
        else:
            self._states, self._logits = self._forward(batch), None
        return self._states

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        if self._logits is not None:
            return to_host(self._logits).take(rows, 0)
        states = self._states[0]
        wanted = states if len(rows) == len(states) else states[list(rows)]
        return to_host(self._decoder.logits(wanted))

    def states(self, rows: range) -> NDArray[np.float32]:
        return to_host(self._states[0][rows.start : rows.stop])

    def move(self, table: int, moves: list[tuple[int, int]]) -> None:
        self.cache.move(table, moves)
