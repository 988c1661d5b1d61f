"""The end of a static step: states to logits, and logits to tokens, on the device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.devices.base import Device, Work
from nereid.engine.runners.base import ShapeStats
from nereid.engine.runners.buckets import fit, ladder
from nereid.engine.runners.device_sampler import DeviceSampler, padded
from nereid.engine.runners.shape_cache import ShapeCache
from nereid.engine.search.draws import Draw, Drawn
from nereid.model.decoder import Decoder
from nereid.options import MAX_TOP_LOG_PROBS


class HeadStages(NamedTuple):
    """The recorded work for one number of rows."""

    pick_states: Work
    project: Work
    project_and_choose_best: Work
    find_likeliest: Work
    sampler: DeviceSampler
    score_chosen: Work


class StaticHead:
    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        states: Tensor,
        most_rows: int,
        shape_stats: ShapeStats,
    ) -> None:
        self._device, self._decoder, self._states = device, decoder, states
        vocab_size = decoder.head.outputs
        self._sizes = ladder(1, most_rows, 4)
        self.shapes = ShapeCache("rows of logits:", self._sizes[::-1], self._prepare, shape_stats)
        self._choose_best = device.compile(decoder.ops.sampling.choose_best)
        floats = partial(torch.zeros, dtype=torch.float32, device=states.device)
        integers = partial(torch.zeros, dtype=torch.int32, device=states.device)
        tops = min(MAX_TOP_LOG_PROBS, vocab_size)
        self._rows, self._picked = integers(most_rows), floats(most_rows, states.shape[1])
        self._scores = floats(most_rows + 1, vocab_size)
        self._all_log_probs = floats(most_rows, vocab_size)
        self._chosen, self._top_ids = integers(most_rows), integers(most_rows, tops)
        self._log_probs, self._top_log_probs = floats(most_rows, 1), floats(most_rows, tops)
        self.tokens = integers(most_rows)  # the last draw's tokens, as the next step's input

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        return self._fetch(rows, lambda stages: stages.project(), self._scores)

    def states(self, rows: Sequence[int]) -> NDArray[np.float32]:
        return self._fetch(rows, lambda stages: stages.pick_states(), self._picked)

    def draw(self, draws: list[Draw]) -> Callable[[], list[Drawn]]:
        self._device.make_current()  # another thread may have launched the forward pass
        if not draws:  # the host must still wait, or it would queue steps without end
            wait = self._device.download(self.tokens)
            return lambda: _read(wait()[:0].tolist())
        most = self._sizes[-1]
        waits = [self._draw(draws[first : first + most]) for first in range(0, len(draws), most)]
        return lambda: [drawn for wait in waits for drawn in wait()]

    def _fetch(
        self, rows: Sequence[int], compute: Callable[[HeadStages], object], result: Tensor
    ) -> NDArray[np.float32]:
        parts = [np.empty((0, result.shape[1]), np.float32)]
        for first in range(0, len(rows), self._sizes[-1]):
            some = rows[first : first + self._sizes[-1]]
            size, stages = self._begin(some)
            compute(stages)
            parts.append(self._device.download(result[:size])()[: len(some)])
        return np.concatenate(parts)

    def _begin(self, rows: Sequence[int]) -> tuple[int, HeadStages]:
        size = fit(self._sizes, len(rows)) or 0
        stages = self.shapes[size]
        self._device.upload(self._rows[:size], padded(np.array(rows, np.int32), size, 0))
        return size, stages

    def _draw(self, draws: list[Draw]) -> Callable[[], list[Drawn]]:
        size, stages = self._begin([draw.row for draw in draws])
        results = [self._chosen]
        if any(draw.wants_log_probs for draw in draws):
            stages.project()
            stages.find_likeliest()
            stages.sampler.choose(draws)
            stages.score_chosen()
            results += [self._log_probs, self._top_ids, self._top_log_probs]
        elif any(draw.edits or draw.cutoffs.temperature for draw in draws):
            stages.project()
            stages.sampler.choose(draws)
        else:
            stages.project_and_choose_best()
        torch.clamp(self._chosen, min=0, out=self.tokens)
        waits = [self._device.download(result[:size]) for result in results]
        return lambda: _read(*(wait()[: len(draws)].tolist() for wait in waits))

    def _prepare(self, size: int) -> HeadStages:
        device, decoder, ops = self._device, self._decoder, self._decoder.ops
        rows, picked, scores = self._rows[:size], self._picked[:size], self._scores[:size]
        chosen, all_log_probs = self._chosen[:size], self._all_log_probs[:size]

        def record(stage: Callable[..., None], *tensors: Tensor) -> Work:
            return device.record(partial(device.compile(stage), *tensors), ops)

        def logits() -> Tensor:
            return decoder.logits(ops.select(self._states, rows))

        tops = self._top_ids[:size], self._top_log_probs[:size]
        return HeadStages(
            device.record(lambda: picked.copy_(ops.select(self._states, rows)), ops),
            device.record(lambda: scores.copy_(logits()), ops),
            device.record(lambda: self._choose_best(logits(), chosen), ops),
            record(_find_likeliest, scores, all_log_probs, *tops),
            DeviceSampler(device, ops, self._scores[: size + 1], chosen),
            record(_score_chosen, all_log_probs, chosen, self._log_probs[:size]),
        )


def _find_likeliest(logits: Tensor, all_log_probs: Tensor, ids: Tensor, log_probs: Tensor) -> None:
    top = all_log_probs.copy_(logits.log_softmax(1)).topk(ids.shape[1])
    ids.copy_(top.indices)
    log_probs.copy_(top.values)


def _score_chosen(all_log_probs: Tensor, chosen: Tensor, log_probs: Tensor) -> None:
    log_probs.copy_(all_log_probs.gather(1, chosen.clamp(min=0)[:, None].long()))


def _read(
    tokens: list[int],
    log_probs: list[list[float]] | None = None,
    top_ids: list[list[int]] | None = None,
    top_log_probs: list[list[float]] | None = None,
) -> list[Drawn]:
    if not (log_probs and top_ids and top_log_probs):
        return list(map(Drawn, tokens))
    return [
        Drawn(token, own, list(zip(ids, tops, strict=True)))
        for token, (own,), ids, tops in zip(tokens, log_probs, top_ids, top_log_probs, strict=True)
    ]
