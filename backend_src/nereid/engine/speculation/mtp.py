"""Drafts with the checkpoint's own layer for multi-token prediction.

The layer's cache has a page for each of the model's, under the same number. So it needs no pool,
and it shares prefixes, forks and is preempted along with the model.

The entry at a position pairs the model's state there with the next token. A sequence that goes on
from another's tokens has its own next token, so it makes that one entry again. If the entry ends a
shared page, the latest sequence's stands for all, which can only make a guess slightly worse.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nereid.engine.pages import GONE
from nereid.engine.runners.base import to_host
from nereid.engine.runners.batches import make_batch, page_copies
from nereid.engine.search.branch import Branch
from nereid.engine.sequence import Segment
from nereid.engine.speculation.drafter import DraftRequest, Guesses, StepOutcome, likeliest
from nereid.engine.speculation.features import FeatureDrafter
from nereid.model.decoder import Decoder
from nereid.ops.interface import PAGE_SIZE, Attention

# Each request that is drafted for in a step takes a spare page, for nodes past its own last page.
SPARE_PAGES = 64


@dataclass
class MtpContext:
    """A branch's entries in the layer's cache."""

    pages: list[int]  # the branch's own list, which the scheduler replaces if it preempts it
    skipped: int  # pages at the start, which may hold no entries of this text
    entries: int = 0
    feature: Tensor | None = None  # the last entry's output, from which the next draft grows

    def table(self, slots: int) -> list[int]:
        return [GONE] * self.skipped + self.pages[self.skipped : -(-slots // PAGE_SIZE)]


class Mtp(FeatureDrafter):
    name = "mtp"
    default_nodes = 3
    width = 2
    levels = 5
    reads_every_row = True

    def __init__(self, decoder: Decoder, page_count: int) -> None:
        assert decoder.mtp
        self._decoder, self._layer, self._ops = decoder, decoder.mtp, decoder.ops
        (attention,) = self._layer.layer.cache_owners
        assert isinstance(attention, Attention)
        self._attention, self._spare = attention, range(page_count, page_count + SPARE_PAGES)
        self._cache = self._ops.kv_cache(1, self._spare.stop, attention)
        # For each page, the model's state at the last position that has an entry.
        self._last_states = torch.empty(
            page_count, decoder.spec.hidden_size, dtype=torch.float32, device=self._ops.device
        )
        self._contexts: dict[Branch, MtpContext] = {}
        # The text whose entries fill each page. A request that takes no drafts writes none.
        self._page_keys: dict[int, bytes] = {}
        self._unread: list[tuple[MtpContext, Segment, Tensor]] = []

    def before_step(self, segments: list[Segment]) -> None:
        for segment in segments:
            for page in segment.pages[segment.cached // PAGE_SIZE :]:
                self._page_keys.pop(page, None)
        own = [each for each in segments if each.sequence and each.sequence.outputs_every_row]
        if moves := page_copies(own).get(0):
            self._ops.move(self._cache, self._attention, moves)
            for _, shared, copy in (copy for segment in own for copy in segment.copies):
                self._last_states[copy] = self._last_states[shared]

    def observe(self, branch: Branch, outcome: StepOutcome) -> None:
        first, states = outcome.first_position, outcome.states[0][outcome.rows]
        end, context = first + len(states), self._context(branch)
        if not context:
            skipped = self._unfilled(branch, first // PAGE_SIZE)
            context = self._contexts[branch] = MtpContext(branch.pages, skipped)
            if first > skipped * PAGE_SIZE:
                first -= 1
                before = self._last_states[branch.pages[first // PAGE_SIZE]]
                states = torch.cat([before[None].to(states.dtype), states])
        context.entries, context.feature = end, None
        for index in range(first // PAGE_SIZE, -(-end // PAGE_SIZE)):
            page, page_end = branch.pages[index], (index + 1) * PAGE_SIZE
            self._last_states[page] = states[min(page_end, end) - 1 - first]
            if page_end <= end:
                self._page_keys[page] = branch.page_keys[index]
        drafts_next = end == len(branch.tokens) - 1 and not branch.has_ended
        tokens = branch.tokens[first + 1 : end + 1]
        segment = Segment(context.table(end), first, tokens, output_rows=int(drafts_next))
        self._unread.append((context, segment, states))

    def after_step(self) -> None:
        unread, self._unread = self._unread, []
        if not unread:
            return
        contexts, segments, states = zip(*unread, strict=True)
        features = iter(self.run(list(segments), torch.cat(states)))
        for context, segment in zip(contexts, segments, strict=True):
            context.feature = next(features) if segment.output_rows else None

    def propose(self, asks: list[DraftRequest]) -> None:
        contexts, features = {}, []
        for ask, spare in zip(asks, self._spare, strict=False):
            context, known = self._context(ask.branch), len(ask.branch.tokens)
            if context and context.feature is not None and context.entries == known - 1:
                contexts[ask] = [*context.table(known), spare], context.entries
                features.append(context.feature)
        self.grow_from(contexts, lambda: torch.stack(features))

    def run(self, segments: list[Segment], features: Tensor) -> Tensor:
        ops, batch = self._ops, make_batch(segments, self._ops.device)
        ops.begin(batch)
        embedded = ops.lookup(self._decoder.embedding, batch.tokens)
        return self._layer.forward(ops, embedded, features, batch, self._cache[0])

    def guesses(self, features: Tensor) -> list[Guesses]:
        return [likeliest(row) for row in to_host(self._decoder.logits(features))]

    def forget(self, branch: Branch) -> None:
        self._contexts.pop(branch, None)

    def start_over(self) -> None:
        self._contexts, self._page_keys, self._unread = {}, {}, []

    def _context(self, branch: Branch) -> MtpContext | None:
        """None for a branch that is new, or has been preempted since its last step."""
        context = self._contexts.get(branch)
        return context if context and context.pages is branch.pages else None

    def _unfilled(self, branch: Branch, pages: int) -> int:
        """How many of its first pages to leave out, so that all the rest hold its entries."""
        while pages and self._page_keys.get(branch.pages[pages - 1]) == branch.page_keys[pages - 1]:
            pages -= 1
        return pages
