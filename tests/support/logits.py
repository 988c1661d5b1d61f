"""Drives the decoder directly, to compare logits."""

import random

import numpy as np
from torch.utils._pytree import tree_leaves

from nereid.engine.pages import GONE
from nereid.engine.sequence import Segment, chain_state_slots
from nereid.engine.startup import start_engine
from nereid.model.checkpoint import open_checkpoint
from nereid.model.decoder import build_decoder
from nereid.model.shard import WHOLE
from nereid.model.weights.fill import DirectFill
from nereid.ops.interface import PAGE_SIZE
from nereid.ops.state_slots import ZERO_STATE
from nereid.settings import Settings


def load_decoder(spec, weights, ops, shard=WHOLE):
    return build_decoder(spec, weights, DirectFill(ops), shard)


def make_engine(model, **settings):
    settings = Settings(model=str(model), **{"check_kernels": False} | settings)
    return start_engine(settings, open_checkpoint(str(model)))


def spoil(cache):
    """Fills every page and state with what would show if it were ever read."""
    for tensor in tree_leaves(cache.layers):
        tensor.fill_(float("nan") if tensor.is_floating_point() else 127)


def all_logits(runner, sequences, chunks):
    """Every position's logits, from one batch that is fed in chunks, over shuffled NaN pages."""
    spoil(runner.cache)
    free = random.Random(0).sample(range(runner.page_count), runner.page_count)
    tables = [
        [[free.pop() for _ in range(0, len(ids), PAGE_SIZE)] for _ in runner.windows]
        for ids in sequences
    ]
    rows = [[] for _ in sequences]
    for step in range(max(map(len, sequences))):
        segments = {}
        for index, ids in enumerate(sequences):
            done = len(rows[index])
            if new := ids[done : done + chunks[(step + index) % len(chunks)]]:
                for table, window in zip(tables[index], runner.windows, strict=True):
                    behind = max(0, done + 1 - window) // PAGE_SIZE if window else 0
                    table[:behind] = [GONE] * behind
                first, *more = tables[index]
                segments[index] = Segment(first, done, new, len(new), more_pages=more)
                if runner.state_count:
                    read = index if done else ZERO_STATE
                    segments[index].state_slots = chain_state_slots(len(new), read, index)
        if not segments:
            break
        runner.submit(list(segments.values()))
        logits = iter(runner.logits(range(sum(len(s.tokens) for s in segments.values()))))
        for index, segment in segments.items():
            rows[index] += [next(logits) for _ in segment.tokens]
    return [np.stack(own) for own in rows]
