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
    def __init__(self, decoder: Decoder, page_count: int) -> None:
        self.page_count = page_count
        self.caches = [decoder.ops.kv_cache(page_count, x.attention) for x in decoder.layers]
        self._device = decoder.ops.device
        self._forward = decoder.ops.capture(partial(decoder.forward, caches=self.caches))

    def submit(self, segments: list[Segment]) -> Tensor:
        """Starts the step. An accelerator may still be working when this returns."""
        return self._forward(make_batch(segments, self._device))

    def collect(self, logits: Tensor) -> NDArray[np.float32]:
        """Waits for the step. The rows last until the next one is submitted."""
        return logits.to("cpu", torch.float32).numpy()


def make_batch(segments: list[Segment], device: torch.device) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    logit_rows: list[int] = []
    pages: list[int] = []
    spans = []
    for segment in segments:
        spans.append((len(tokens), len(segment.tokens), segment.cached, len(pages)))
        places = range(segment.cached, segment.cached + len(segment.tokens))
        tokens += segment.tokens
        positions += places
        slots += [segment.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in places]
        logit_rows += range(len(tokens) - segment.logit_rows, len(tokens))
        pages += segment.pages

    def placed(values: list[int]) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32)).to(device)

    return Batch(
        tokens=placed(tokens),
        positions=placed(positions),
        slots=placed(slots),
        logit_rows=placed(logit_rows),
        pages=placed(pages),
        spans=torch.from_numpy(np.array(spans, np.int32)),
    )
