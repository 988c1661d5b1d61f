"""Uploads what a batch's draws ask for, and runs the stages of sampling that they need."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.devices.base import Device, Work
from nereid.engine.search.draws import Draw, Edits, Entries
from nereid.ops.interface import Ops
from nereid.ops.sampling import PARAMETERS

NO_EDITS = Edits()
# Room for a batch's biases or penalized tokens. Any more go in further rounds.
ENTRIES_A_ROW, SPARE_ENTRY_ROWS = 1024, 8


class DeviceSampler:
    """Samples batches of one size. Building it overwrites the scores and the chosen tokens."""

    def __init__(self, device: Device, ops: Ops, scores: Tensor, chosen: Tensor) -> None:
        """`scores` has a row for each of `chosen`, and a spare one."""
        self._device, self._sampling = device, ops.sampling
        size, vocab_size = len(chosen), scores.shape[1]
        floats = partial(torch.zeros, dtype=torch.float32, device=scores.device)
        integers = partial(torch.zeros, dtype=torch.int32, device=scores.device)
        self._starts = integers(size + 1)
        self._entries = floats((size + SPARE_ENTRY_ROWS) * min(ENTRIES_A_ROW, vocab_size), 2)
        self._penalties = floats(size + 1, len(NO_EDITS.penalties))
        self._mask_rows, self._masks = integers(size), integers(size, -(-vocab_size // 32))
        self._parameters = floats(size, len(PARAMETERS))

        def record(stage: Callable[..., None], *tensors: Tensor) -> Work:
            return device.record(partial(device.compile(stage), *tensors), ops)

        edited = scores.view(-1), self._starts, self._entries
        self._add = record(ops.sampling.add, *edited)
        self._penalize = record(ops.sampling.penalize, *edited, self._penalties)
        self._forbid = record(ops.sampling.forbid, scores[:size], self._mask_rows, self._masks)
        self._choose_best = record(ops.sampling.choose_best, scores[:size], chosen)
        self._choice_stages = {
            stage: record(stage, scores[:size], self._parameters, chosen)
            for stage in ops.sampling.choice_stages()
        }

    def choose(self, draws: Sequence[Draw]) -> None:
        """Queues the sampling after the device's earlier work. It overwrites the scores."""
        if any(draw.edits for draw in draws):
            self._edit([draw.edits or NO_EDITS for draw in draws])
        sampled = {draw.cutoffs for draw in draws if draw.cutoffs.temperature}
        if not sampled:
            self._choose_best()
            return
        self._upload_rows(self._parameters, [(*draw.cutoffs, draw.chance) for draw in draws])
        for stage in self._sampling.choice_stages(sampled):
            self._choice_stages[stage]()

    def _edit(self, edits: list[Edits]) -> None:
        if biases := [bias for each in edits for bias in each.biases]:
            lengths = [sum(map(len, each.biases)) for each in edits]
            self._apply(self._add, np.concatenate(biases), lengths)
        if any(lengths := [len(each.seen) for each in edits]):
            self._upload_rows(self._penalties, [each.penalties for each in edits])
            self._apply(self._penalize, np.concatenate([each.seen for each in edits]), lengths)
        if masks := [each.allowed for each in edits if each.allowed is not None]:
            is_guided = np.array([each.allowed is not None for each in edits])
            mask_rows = np.where(is_guided, is_guided.cumsum() - 1, -1).astype(np.int32)
            self._device.upload(self._mask_rows, padded(mask_rows, len(self._mask_rows), -1))
            self._upload_start(self._masks, np.concatenate(masks).reshape(len(masks), -1))
            self._forbid()

    def _apply(self, stage: Work, entries: Entries, lengths: list[int]) -> None:
        starts = np.fromiter(accumulate(lengths, initial=0), np.int32)
        starts, room = padded(starts, len(self._starts), len(entries)), len(self._entries)
        for first in range(0, len(entries), room):
            own = starts if len(entries) <= room else (starts - first).clip(0, room)
            self._device.upload(self._starts, own)
            self._upload_start(self._entries, entries[first : first + room])
            stage()

    def _upload_rows(self, target: Tensor, rows: list[tuple[float, ...]]) -> None:
        values = np.fromiter(chain.from_iterable(rows), np.float32).reshape(len(rows), -1)
        self._device.upload(target, padded(values, len(target), 0))

    def _upload_start(self, target: Tensor, values: NDArray[Any]) -> None:
        if self._sampling.reads_padding:
            self._device.upload(target, padded(values, len(target), 0))
        else:
            self._device.upload(target[: len(values)], values)


def padded(values: NDArray[Any], size: int, padding: int) -> NDArray[Any]:
    if len(values) == size:
        return values
    rest = np.full((size - len(values), *values.shape[1:]), padding, values.dtype)
    return np.concatenate([values, rest])
