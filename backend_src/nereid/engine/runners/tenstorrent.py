"""Runs a step as calls to Tenstorrent's whole model: one that decodes, and one for each prompt."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.devices.base import GIB
from nereid.devices.tenstorrent import Tenstorrent
from nereid.devices.tenstorrent.model import BLOCK_SIZE, WholeModel
from nereid.engine import sequence as scheduled
from nereid.engine.runners.base import Runner, ShapeStats, to_host
from nereid.engine.sequence import Segment
from nereid.errors import StartupError
from nereid.model.checkpoint import Checkpoint

log = logging.getLogger(__name__)

# Kept free on each chip for a prompt's activations. It is a guess.
WORKING_BYTES = GIB


class TenstorrentRunner(Runner):
    page_size = BLOCK_SIZE
    can_move = gives_hidden_states = False
    can_chunk = False  # a prompt can resume only at the start of a block

    def __init__(self, device: Tenstorrent, checkpoint: Checkpoint) -> None:
        self._model, settings = WholeModel(device, checkpoint), device.settings
        log.info("loaded %s on a tt mesh of %d", settings.model, settings.tensor_parallel)
        context_pages = -(-checkpoint.spec.context_length // BLOCK_SIZE)
        super().__init__(_pool_pages(device, self._model.block_bytes, context_pages))
        self._model.allocate(self.page_count + 1)
        self._width = min(context_pages, self.page_count)
        self.can_reuse_prefixes = self._model.reuses_prefixes
        self.shape_count = self._model.warm_up_steps
        # Each running sequence's row, and the list of pages with which it was admitted.
        self._rows: dict[scheduled.Sequence, tuple[int, list[int]]] = {}

    def warm(self, shape: int) -> None:
        self._model.warm(shape, self._width)

    def submit(self, segments: list[Segment]) -> list[Tensor]:
        # The scheduler drops that list when the sequence ends or is preempted, not when it pauses.
        self._rows = {each: held for each, held in self._rows.items() if each.pages is held[1]}
        self.shape_stats = ShapeStats()
        step = {segment.sequence: segment for segment in segments if segment.sequence}
        # A prompt may share a page that this step fills: by decoding, or for an earlier prompt.
        logits = self._decode({each: step[each] for each in step if each in self._rows})
        self._logits = [
            logits[each] if each in logits else self._prefill(each, step[each]) for each in step
        ]
        return []

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        return to_host(torch.stack([self._logits[row].float() for row in rows]))

    def move(self, table: int, moves: list[tuple[int, int]]) -> None:
        assert not moves

    def _decode(self, step: dict[scheduled.Sequence, Segment]) -> dict[scheduled.Sequence, Tensor]:
        if not step:
            return {}
        count = self._model.rows
        tokens = torch.zeros(count, dtype=torch.int32)
        positions = torch.full_like(tokens, -1)
        tables = torch.zeros(count, self._width, dtype=torch.int32)
        rows = {sequence: self._rows[sequence][0] for sequence in step}
        for sequence, segment in step.items():
            row, (token,) = rows[sequence], segment.tokens
            tokens[row], positions[row], tables[row] = token, segment.cached, self._table(segment)
        self.shape_stats = ShapeStats([(count, 1, self._width)], padding=count - len(step))
        # The logits are copied, because a trace may use its output's buffer again.
        logits = self._model.decode(tokens, positions, tables).clone()
        return {sequence: logits[row] for sequence, row in rows.items()}

    def _prefill(self, sequence: scheduled.Sequence, segment: Segment) -> Tensor:
        """Takes one prompt, because the model ignores cached prefixes if it batches several."""
        row = min(set(range(self._model.rows)) - {row for row, _ in self._rows.values()})
        self._rows[sequence] = (row, sequence.pages)
        return self._model.prefill(row, sequence.tokens, segment.cached, self._table(segment))

    def _table(self, segment: Segment) -> Tensor:
        """Page n is block n + 1. The rest is block 0, where a prompt's padding may be written."""
        table = torch.zeros(self._width, dtype=torch.int32)
        table[: len(segment.pages)] = torch.tensor(segment.pages) + 1
        return table


def _pool_pages(device: Tenstorrent, page_bytes: int, context_pages: int) -> int:
    """Sizes the KV pool from the free memory, so call it after the weights are loaded."""
    settings, free = device.settings, device.free_bytes()
    if settings.kv_cache_tokens is None:
        affordable = int(device.usable_bytes(free) - WORKING_BYTES) // page_bytes
        pages = max(1, min(affordable, settings.batch_size * context_pages))
    elif not (pages := settings.kv_cache_tokens // BLOCK_SIZE):
        raise StartupError(f"--kv-cache-tokens: a page on tt has {BLOCK_SIZE} tokens")
    if (need := (pages + 1) * page_bytes) > free:
        raise StartupError(
            f"too little memory on tt: a KV pool of {pages * BLOCK_SIZE} tokens needs "
            f"{need / GIB:.1f} GiB on each chip, but the weights leave {free / GIB:.1f} GiB; "
            "lower --kv-cache-tokens or raise --tensor-parallel"
        )
    return pages
