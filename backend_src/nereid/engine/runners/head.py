"""The end of a static step: states to logits, and logits to tokens, on the device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.devices.base import Device, Work
from nereid.engine.runners import sampler
from nereid.engine.runners.base import ShapeStats
from nereid.engine.runners.buckets import fit, ladder
from nereid.engine.runners.shapes import Shapes
from nereid.engine.search.draws import Cutoffs, Draw, Drawn, Edit
from nereid.model.decoder import Decoder
from nereid.options import MAX_TOP_LOG_PROBS

Stage = Callable[..., None]

EDITS_A_ROW = 256
# In the order in which they apply, with the cut-offs that each takes after the temperature.
CUTS: dict[Stage, tuple[str, ...]] = {
    sampler.cut_by_rank: ("top_k", "top_p"),
    sampler.cut_by_share: ("min_p",),
    sampler.cut_atypical: ("typical_p",),
    sampler.cut_unlikely: ("epsilon_cutoff", "eta_cutoff"),
}
STAGES: list[Stage] = [sampler.add, sampler.penalize, *CUTS]
STAGES += [sampler.choose_best, sampler.choose_at_random, sampler.describe]


class Head:
    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        states: Tensor,
        most_rows: int,
        shape_stats: ShapeStats,
    ) -> None:
        self._device, self._decoder, self._states = device, decoder, states
        self._vocab_size = decoder.head.outputs
        self._sizes = ladder(1, most_rows, 4)
        self.shapes = Shapes("rows of logits:", self._sizes[::-1], self._prepare, shape_stats)
        self._compiled = {stage: device.compile(stage) for stage in STAGES}
        floats = partial(torch.zeros, dtype=torch.float32, device=states.device)
        integers = partial(torch.zeros, dtype=torch.int32, device=states.device)
        tops = min(MAX_TOP_LOG_PROBS, self._vocab_size)
        self._rows, self._parameters = integers(most_rows), floats(most_rows, len(Cutoffs()) + 1)
        self._places, self._amounts = (make(most_rows * EDITS_A_ROW) for make in (integers, floats))
        self._picked = floats(most_rows, states.shape[1])
        self._logits = floats(most_rows, self._vocab_size)
        self._scores = floats(most_rows * self._vocab_size + 1)  # the last takes padding's edits
        self._chosen, self._top_ids = integers(most_rows), integers(most_rows, tops)
        self._log_probs = floats(most_rows, 1 + tops)
        self.tokens = integers(most_rows)  # the last draw's tokens, as the next step's input

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        return self._fetch(rows, self._project, self._logits)

    def states(self, rows: Sequence[int]) -> NDArray[np.float32]:
        return self._fetch(rows, self._pick, self._picked)

    def draw(self, draws: list[Draw]) -> Callable[[], list[Drawn]]:
        if not draws:  # still something to wait for, or the host would queue steps without end
            wait = self._device.download(self.tokens)
            return lambda: _read(wait()[:0].tolist())
        most = self._sizes[-1]
        waits = [self._draw(draws[first : first + most]) for first in range(0, len(draws), most)]
        return lambda: [drawn for wait in waits for drawn in wait()]

    def _fetch(self, rows: Sequence[int], stage: Stage, result: Tensor) -> NDArray[np.float32]:
        parts = [np.empty((0, result.shape[1]), np.float32)]
        for first in range(0, len(rows), self._sizes[-1]):
            some = rows[first : first + self._sizes[-1]]
            size, _ = self._begin(some, stage)
            parts.append(self._device.download(result[:size])()[: len(some)])
        return np.concatenate(parts)

    def _begin(self, rows: Sequence[int], stage: Stage) -> tuple[int, dict[Stage, Work]]:
        size = fit(self._sizes, len(rows)) or 0
        stages = self.shapes[size]
        self._device.upload(self._rows[:size], _padded(np.array(rows, np.int32), size, 0))
        stages[stage]()
        return size, stages

    def _draw(self, draws: list[Draw]) -> Callable[[], list[Drawn]]:
        size, stages = self._begin([draw.row for draw in draws], self._project)
        edited = [(row, draw.edits) for row, draw in enumerate(draws) if draw.edits]
        for kind, stage in enumerate((sampler.add, sampler.penalize, sampler.add)):
            edits = [(row, edit) for row, own in edited for edit in own[kind]]
            self._edit(edits, size * EDITS_A_ROW, stages[stage])
        stages[sampler.choose_best]()
        if sampled := {draw.cutoffs for draw in draws if draw.cutoffs.temperature}:
            parameters = [(*draw.cutoffs, draw.chance) for draw in draws]
            parameters += [(*Cutoffs(), 0)] * (size - len(draws))
            self._device.upload(self._parameters[:size], np.array(parameters, np.float32))
            for cut, names in CUTS.items():
                if any(getattr(c, n) != getattr(Cutoffs(), n) for c in sampled for n in names):
                    stages[cut]()
            stages[sampler.choose_at_random]()
        torch.clamp(self._chosen, min=0, out=self.tokens)
        results = [self._chosen]
        if any(draw.describes for draw in draws):
            stages[sampler.describe]()
            results += [self._top_ids, self._log_probs]
        waits = [self._device.download(result[:size]) for result in results]
        return lambda: _read(*(wait()[: len(draws)].tolist() for wait in waits))

    def _edit(self, edits: list[tuple[int, Edit]], size: int, apply: Work) -> None:
        if not edits:
            return
        places = np.concatenate(
            [row * self._vocab_size + e.ids for row, e in edits], dtype=np.int32
        )
        amounts = [np.broadcast_to(edit.amounts, len(edit.ids)) for _, edit in edits]
        all_amounts = np.concatenate(amounts, dtype=np.float32)
        for first in range(0, len(places), size):
            some = slice(first, first + size)
            spare = len(self._scores) - 1
            self._device.upload(self._places[:size], _padded(places[some], size, spare))
            self._device.upload(self._amounts[:size], _padded(all_amounts[some], size, 1))
            apply()

    def _pick(self, rows: Tensor, picked: Tensor) -> None:
        picked.copy_(self._decoder.ops.select(self._states, rows))

    def _project(self, rows: Tensor, logits: Tensor, scores: Tensor) -> None:
        ops = self._decoder.ops
        scores.copy_(logits.copy_(self._decoder.logits(ops.select(self._states, rows))))

    def _prepare(self, size: int) -> dict[Stage, Work]:
        logits, chosen = self._logits[:size], self._chosen[:size]
        scores = self._scores[: logits.numel()].view_as(logits)
        columns = torch.split(self._parameters[:size], 1, dim=1)
        named = dict(zip((*Cutoffs._fields, "chance"), columns, strict=True))
        temperature, edits = named["temperature"], size * EDITS_A_ROW
        arguments: dict[Stage, tuple[Tensor, ...]] = {
            self._pick: (self._rows[:size], self._picked[:size]),
            self._project: (self._rows[:size], logits, scores),
            sampler.add: (self._scores, self._places[:edits], self._amounts[:edits]),
            sampler.penalize: (self._scores, self._places[:edits], self._amounts[:edits]),
            **{cut: (scores, temperature, *(named[n] for n in CUTS[cut])) for cut in CUTS},
            sampler.choose_best: (scores, chosen),
            sampler.choose_at_random: (scores, temperature, named["chance"], chosen),
            sampler.describe: (logits, chosen, self._top_ids[:size], self._log_probs[:size]),
        }
        return {
            stage: self._device.record(
                partial(self._compiled.get(stage, stage), *tensors), self._decoder.ops
            )
            for stage, tensors in arguments.items()
        }


def _padded(values: NDArray[Any], size: int, padding: int) -> NDArray[Any]:
    return np.concatenate([values, np.full(size - len(values), padding, values.dtype)])


def _read(
    tokens: list[int],
    top_ids: list[list[int]] | None = None,
    log_probs: list[list[float]] | None = None,
) -> list[Drawn]:
    if not (top_ids and log_probs):
        return [Drawn(token) for token in tokens]
    return [
        Drawn(token, own, list(zip(ids, tops, strict=True)))
        for token, ids, (own, *tops) in zip(tokens, top_ids, log_probs, strict=True)
    ]
