"""Attention in plain torch whose shapes follow only the batch's, for devices that replay graphs.

Whole pages are gathered, so every stale slot is replaced, not just given no weight: it may be NaN.
"""

import torch
from torch import Tensor

from nereid.ops.interface import BLOCK_PAGES, PAGE_SIZE, Attention, Batch
from nereid.ops.reference import ReferenceOps, scores, weighted

BLOCK = BLOCK_PAGES * PAGE_SIZE


class StaticOps(ReferenceOps):
    layout = "grid"
    name = "static-shape ops"

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: Tensor,
        batch: Batch,
        latents: Tensor | None = None,
    ) -> Tensor:
        if not batch.is_grid:  # a drafter's network
            return super().attend(qkv, attention, cache, batch)
        queries = self.store(qkv, attention, cache, batch)
        attend = self._by_blocks if batch.longest == 1 else self._by_sequences
        return attend(queries, attention, cache, batch).reshape(len(qkv), -1)

    def _by_sequences(
        self, queries: Tensor, attention: Attention, cache: Tensor, batch: Batch
    ) -> Tensor:
        """Prompts and drafts: each sequence against a context as long as the longest."""
        count = len(batch.spans)
        _, rows, cached, _, trunk, _ = batch.spans[:, None, None].unbind(-1)
        slots = self._range(len(batch.pages) // count * PAGE_SIZE)
        keys, values = _gather(cache, batch.pages, (slots < cached + rows)[:, 0])

        # A padding row sees the first slot at least, which keeps its softmax finite.
        own_slots = cached + self._range(batch.longest)[:, None]
        nodes = slots - trunk
        low, high = batch.ancestors.view(count, -1, 1, 2).unbind(-1)
        is_ancestor = (torch.where(nodes < 32, low, high) >> (nodes & 31)) & 1 == 1
        sees = (slots <= own_slots) & ((nodes < 0) | is_ancestor | (slots == 0))
        # What a row sees is a chain, so a key's distance is the count of those seen after it.
        seen = sees.cumsum(-1, dtype=torch.int32)
        distances = torch.where(sees, seen[..., -1:] - seen, -1)
        queries = torch.unflatten(queries, 0, (count, -1)).transpose(1, 2)
        return self.mix(queries, keys, values, distances, attention).transpose(1, 2)

    def _by_blocks(
        self, queries: Tensor, attention: Attention, cache: Tensor, batch: Batch
    ) -> Tensor:
        """Decoding: one list of all sequences' blocks, so the cost follows the total context."""
        _, rows, cached, first_page, _, _ = batch.spans.unbind(-1)
        starts = self._range(len(batch.pages) // BLOCK_PAGES) * BLOCK_PAGES
        # Padding blocks go to the last real sequence, which finds them past its end.
        has_begun = (first_page <= starts[:, None]) & (rows > 0)
        owners = (has_begun.sum(1, dtype=torch.int32) - 1).clamp(min=0)
        ends = (first_page * PAGE_SIZE + cached).index_select(0, owners)
        distances = (ends - starts * PAGE_SIZE)[:, None] - self._range(BLOCK)
        keys, values = _gather(cache, batch.pages, distances >= 0)
        own = queries.index_select(0, owners)[:, :, None]
        raw = scores(own, keys, distances[:, None], attention)  # [blocks, heads, 1, BLOCK]

        # Selecting and adding by index, as a product with a 0 would spread one sequence's NaN.
        is_own = (self._range(len(queries))[:, None] == owners)[..., None]
        peaks = torch.where(is_own, raw.amax((2, 3)), -torch.inf).amax(1)
        weights = (raw - peaks.index_select(0, owners)[..., None, None]).exp()
        parts = torch.cat([weighted(weights, values).float(), weights.sum(-1, keepdim=True)], -1)
        sums = parts.new_zeros(len(queries), *parts.shape[1:]).index_add_(0, owners, parts)
        # The peak's own weight is 1, so only a padding row's total is less.
        return (sums[..., :-1] / sums[..., -1:].clamp(min=1)).to(self.dtype)

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)


def _gather(cache: Tensor, pages: Tensor, is_filled: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values as [groups, kv heads, slots, head_dim], for `is_filled` [groups, slots]."""
    gathered = cache.index_select(1, pages).view(2, *is_filled.shape, *cache.shape[-2:])
    keys, values = gathered.masked_fill(~is_filled[..., None, None], 0).transpose(2, 3)
    return keys, values
