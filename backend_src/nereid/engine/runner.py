"""Runs a step's segments through the decoder, and owns the KV memory."""

from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.engine.scheduler import Segment
from nereid.model.decoder import Decoder
from nereid.ops.interface import PAGE_SIZE, Batch


class Runner:
    def __init__(self, decoder: Decoder, page_count: int, taps: tuple[int, ...] = ()) -> None:
        self.decoder, self.page_count = decoder, page_count
        self._ops, self._attention = decoder.ops, decoder.layers[0].attention
        # One page more than the pool has, for `rehearse`.
        self.cache = self._ops.kv_cache(len(decoder.layers), page_count + 1, self._attention)
        self._forward = self._ops.capture(partial(decoder.forward, cache=self.cache, taps=taps))

    def submit(self, segments: list[Segment]) -> list[Tensor]:
        """Starts the step, and gives the decoder's states, which last until the next one.

        An accelerator may still be working when this returns.
        """
        self.move([move for segment in segments for move in _page_copy(segment)])
        return self._forward(make_batch(segments, self._ops.device))

    def logits(self, states: Tensor) -> NDArray[np.float32]:
        """Waits for the step."""
        return to_host(self._ops.linear(states, self.decoder.head))

    def move(self, moves: list[tuple[int, int]]) -> None:
        if moves:
            self._ops.move(self.cache, self._attention, moves)

    def rehearse(self, rows: int) -> None:
        """A decoding step that touches no request's pages."""
        self.logits(self.submit([Segment([self.page_count], 0, [0], output_rows=1)] * rows)[0])


def to_host(values: Tensor) -> NDArray[np.float32]:
    return values.to("cpu", torch.float32).numpy()


def slot_of(pages: list[int], index: int) -> int:
    return pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE


def make_batch(segments: list[Segment], device: torch.device) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    output_rows: list[int] = []
    pages: list[int] = []
    parents: list[int] = []
    spans = []
    for segment in segments:
        cached, end = segment.cached, segment.cached + len(segment.tokens)
        trunk = end - len(segment.parents)
        spans.append((len(tokens), end - cached, cached, len(pages), trunk, len(parents)))
        tokens += segment.tokens
        node_positions: list[int] = []
        for parent in segment.parents:
            node_positions.append(trunk if parent < 0 else node_positions[parent] + 1)
        positions += [*range(cached, trunk), *node_positions[max(0, cached - trunk) :]]
        slots += [slot_of(segment.pages, index) for index in range(cached, end)]
        output_rows += range(len(tokens) - segment.output_rows, len(tokens))
        pages += segment.pages
        parents += segment.parents

    def placed(values: list[int]) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32)).to(device)

    return Batch(
        tokens=placed(tokens),
        positions=placed(positions),
        slots=placed(slots),
        output_rows=placed(output_rows),
        pages=placed(pages),
        parents=torch.from_numpy(np.array(parents, np.int32)),
        spans=torch.from_numpy(np.array(spans, np.int32)),
    )


def _page_copy(segment: Segment) -> list[tuple[int, int]]:
    if segment.copy_of is None:
        return []
    source, target = segment.copy_of, segment.pages[segment.cached // PAGE_SIZE]
    filled = range(segment.cached % PAGE_SIZE)
    return [(source * PAGE_SIZE + offset, target * PAGE_SIZE + offset) for offset in filled]
