"""EAGLE 1, 2 and 3: a small decoder, with its own pages, that continues the model's features."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from nereid.engine.pages import PagePool
from nereid.engine.runners.base import to_host
from nereid.engine.runners.batches import make_batch
from nereid.engine.search.branch import Branch
from nereid.engine.sequence import Segment
from nereid.engine.speculation.drafter import (
    DraftRequest,
    Guesses,
    StepOutcome,
    likeliest,
)
from nereid.engine.speculation.features import FeatureDrafter
from nereid.model.eagle import EagleNetwork
from nereid.ops.interface import PAGE_SIZE


@dataclass
class EagleContext:
    """A branch's entries in the drafter's pages, and the features that are yet to join them."""

    end: int  # the position after the last feature
    unread: list[Tensor] = field(default_factory=list)
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Eagle(FeatureDrafter):
    name = "eagle"
    # Features are not in the prefix cache, so each token of context must be computed again.
    context = 256

    def __init__(self, network: EagleNetwork, page_count: int) -> None:
        self._network, self.taps = network, network.taps
        self._pool = PagePool(page_count)
        self._cache = network.kv_cache(page_count)
        self._contexts: dict[Branch, EagleContext] = {}

    def observe(self, branch: Branch, outcome: StepOutcome) -> None:
        context = self._contexts.setdefault(branch, EagleContext(outcome.first_position))
        if context.end != outcome.first_position:
            context.unread = []
            self._empty(context)
        rows = outcome.rows[-self.context :]
        sources = outcome.states[1:] or outcome.states
        context.unread += torch.cat([states[rows] for states in sources], dim=1).unbind()
        context.end = outcome.first_position + len(outcome.rows)
        if len(context.unread) > self.context or len(rows) < len(outcome.rows):
            context.unread = context.unread[-self.context :]
            self._empty(context)

    def propose(self, asks: list[DraftRequest]) -> None:
        contexts = {ask: context for ask in asks if (context := self._prepare(ask.branch))}
        self.grow_from(
            {ask: (own.pages, own.cached + len(own.unread)) for ask, own in contexts.items()},
            lambda: self._catch_up(contexts),
        )

    def run(self, segments: list[Segment], features: Tensor) -> Tensor:
        return self._network.forward(make_batch(segments, features.device), features, self._cache)

    def guesses(self, features: Tensor) -> list[Guesses]:
        logits = to_host(self._network.logits(features))
        return [likeliest(row, self._network.token_map) for row in logits]

    def forget(self, branch: Branch) -> None:
        if context := self._contexts.pop(branch, None):
            self._empty(context)

    def start_over(self) -> None:
        for branch in list(self._contexts):
            self.forget(branch)

    def _prepare(self, branch: Branch) -> EagleContext | None:
        context = self._contexts.get(branch)
        if not (context and context.unread and context.end == len(branch.tokens) - 1):
            return None
        slots = context.cached + len(context.unread) + self.width * (self.levels - 1)
        pages = self._pool.acquire([], max(0, -(-slots // PAGE_SIZE) - len(context.pages)))
        if pages is None:
            self._empty(context)  # a shorter context only makes worse guesses
            return None
        context.pages += pages
        return context

    def _catch_up(self, contexts: dict[DraftRequest, EagleContext]) -> Tensor:
        segments, unread = [], []
        for ask, context in contexts.items():
            tokens = ask.branch.tokens[-len(context.unread) :]
            segments.append(Segment(context.pages, context.cached, tokens, output_rows=1))
            unread += context.unread
            context.cached, context.unread = context.cached + len(tokens), []
        return self.run(segments, self._network.read(torch.stack(unread)))

    def _empty(self, context: EagleContext) -> None:
        self._pool.release(context.pages)
        context.pages, context.cached = [], 0
