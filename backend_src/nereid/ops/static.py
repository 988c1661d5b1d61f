"""Ops in plain torch whose shapes follow only the batch's, for devices that replay graphs.

Whole pages are gathered, so every stale slot is replaced, not just given no weight: it may be NaN.
"""

from collections.abc import Set
from typing import Self

import torch
from torch import Tensor

from nereid.ops import static_recurrence
from nereid.ops.attention import is_ancestor, joined, scores, seeing_ahead, weighted
from nereid.ops.interface import (
    BLOCK_PAGES,
    PAGE_SIZE,
    Attention,
    Batch,
    Convolution,
    Experts,
    Layout,
    LowRank,
    Recurrence,
)
from nereid.ops.reference import ReferenceOps
from nereid.ops.routing import route

BLOCK = BLOCK_PAGES * PAGE_SIZE
GATHERED_WEIGHTS = 1 << 27  # of experts, at once
SCORES_AT_ONCE = 1 << 27  # of a prompt's attention


class StaticOps(ReferenceOps):
    layout: Layout = "grid"
    name = "static-shape ops"

    @classmethod
    def without(cls, replaced: Set[str]) -> type[Self]:
        """A subclass of a set with kernels, in which these ops are plain torch again."""
        kept = {op for op in cls.kernels if replaced.isdisjoint(cls.replaced_with(op))}
        if not (gone := {*cls.kernels} - kept):
            return cls
        plain = {name: getattr(StaticOps, name) for op in gone for name in cls.replaced_with(op)}
        name = f"{cls.name}, but plain torch for {', '.join(sorted(gone))}"
        return type(cls.__name__, (cls,), plain | {"name": name, "kernels": tuple(sorted(kept))})

    @classmethod
    def replaced_with(cls, op: str) -> tuple[str, ...]:
        """The op, and the attributes that must be plain torch's if it is."""
        return (op,)

    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        """Sorts rows into tiles, each of one expert. At worst half of their rows are padding."""
        if not len(x):
            return x
        ids, shares = route(logits, experts.routing)
        first = experts.mlp_in
        size = -(-ids.numel() // first.count)
        tile_rows, owners = self._assign_tiles(ids.flatten(), first.count, size)
        tiles = x.new_zeros(len(owners) * size, x.shape[1])
        tiles.index_copy_(0, tile_rows, x[:, None].expand(*ids.shape, -1).flatten(0, 1))
        tiles = tiles.view(len(owners), size, -1)

        step = max(1, GATHERED_WEIGHTS // (first.outputs * first.inputs))
        results = [
            self.expert_mlp(rows, experts, own)
            for rows, own in zip(torch.split(tiles, step), torch.split(owners, step), strict=True)
        ]
        chosen = torch.cat(results).flatten(0, 1).index_select(0, tile_rows).view(*ids.shape, -1)
        total = (chosen * shares[..., None]).sum(1).to(x.dtype)
        return total if residual is None else residual + total

    def _assign_tiles(self, ids: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
        """The row in the tiles for each choice of an expert, and each tile's expert."""
        so_far = (ids[:, None] == self._range(count)).cumsum(0, dtype=torch.int32)
        needed = (so_far[-1] + size - 1) // size
        ends = needed.cumsum(0, dtype=torch.int32)
        tile_rows = ((ends - needed) * size + so_far - 1).gather(1, ids[:, None])[:, 0]
        most = (len(ids) + count * (size - 1)) // size
        return tile_rows.long(), (ends <= self._range(most)[:, None]).sum(1).clamp(max=count - 1)

    def add_low_rank(self, product: Tensor, x: Tensor, low_rank: LowRank, slots: Tensor) -> Tensor:
        """Gathering weights for many rows costs more than taking each row through every slot."""
        down, up = low_rank.down, low_rank.up
        if len(x) <= len(down):
            return super().add_low_rank(product, x, low_rank, slots)
        narrow = (x @ down.flatten(0, 2).T).view(len(x), *down.shape[:3])
        narrow = narrow.masked_fill((slots != self._range(len(down)))[..., None, None], 0)
        parts = zip(narrow.unbind(2), low_rank.by_part(up.flatten(0, 1)), strict=True)
        return product + torch.cat([own.flatten(1) @ weights for own, weights in parts], 1)

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        if not batch.is_grid:
            return super().convolve(x, convolution, states, batch)
        grid = static_recurrence.GridStates(states, batch)
        return static_recurrence.convolve(x, convolution, grid).to(x.dtype)

    def recur(
        self, qkv: Tensor, steps: Tensor, recurrence: Recurrence, states: Tensor, batch: Batch
    ) -> Tensor:
        if not batch.is_grid:
            return super().recur(qkv, steps, recurrence, states, batch)
        grid = static_recurrence.GridStates(states, batch)
        return static_recurrence.recur(qkv, steps, recurrence, grid).to(qkv.dtype)

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: Tensor,
        batch: Batch,
        latents: Tensor | None = None,
    ) -> Tensor:
        if not batch.is_grid:  # a drafter's network
            return super().attend(qkv, attention, cache, batch, latents)
        queries = self.store(joined(qkv, latents), attention, cache, batch)
        attend = self._by_blocks if batch.longest == 1 else self._by_sequences
        return attend(queries, attention, cache, batch).reshape(len(qkv), -1)

    def _by_sequences(
        self, queries: Tensor, attention: Attention, cache: Tensor, batch: Batch
    ) -> Tensor:
        """Attends for prompts and drafts, with each context padded to the longest."""
        count = len(batch.spans)
        _, rows, cached, _, trunk, _ = batch.spans[:, None, None].unbind(-1)
        slots = self._range(len(batch.pages) // count * PAGE_SIZE)
        keys, values = self._gather(cache, attention, batch.pages, (slots < cached + rows)[:, 0])
        nodes = slots - trunk

        def attend(
            queries: Tensor, own_slots: Tensor, ancestors: Tensor, ahead: Tensor | None = None
        ) -> Tensor:
            # A padding row sees the first slot at least, which keeps its softmax finite.
            sees = (slots <= own_slots) & (
                (nodes < 0) | is_ancestor(ancestors, nodes) | (slots == 0)
            )
            # What a row sees is a chain, so a key's distance is the count of those seen after it.
            seen = sees.cumsum(-1, dtype=torch.int32)
            distances = torch.where(sees, seen[..., -1:] - seen, -1)
            if ahead is not None:
                distances = seeing_ahead(distances, own_slots, ahead)
            mixed = self.mix(queries.transpose(1, 2), keys, values, distances, attention)
            return mixed.transpose(1, 2)

        by_row = [
            torch.unflatten(queries, 0, (count, -1)),
            cached + self._range(batch.longest)[:, None],
            batch.ancestors.view(count, -1, 1, 2),
        ]
        if attention.sees_ahead and batch.ahead is not None:
            by_row.append(batch.ahead.view(count, -1, 1))
        step = max(1, SCORES_AT_ONCE // (count * attention.heads * len(slots)))
        parts = zip(*(torch.split(each, step, 1) for each in by_row), strict=True)
        return torch.cat([attend(*part) for part in parts], 1)

    def _by_blocks(
        self, queries: Tensor, attention: Attention, cache: Tensor, batch: Batch
    ) -> Tensor:
        """Attends for decoding, over a list of blocks, so the cost follows the total context."""
        _, rows, cached, first_page, _, _ = batch.spans.unbind(-1)
        starts = self._range(len(batch.pages) // BLOCK_PAGES) * BLOCK_PAGES
        # Padding blocks go to the last real sequence, which finds them past its end.
        has_begun = (first_page <= starts[:, None]) & (rows > 0)
        owners = (has_begun.sum(1, dtype=torch.int32) - 1).clamp(min=0)
        ends = (first_page * PAGE_SIZE + cached).index_select(0, owners)
        distances = (ends - starts * PAGE_SIZE)[:, None] - self._range(BLOCK)
        keys, values = self._gather(cache, attention, batch.pages, distances >= 0)
        own = queries.index_select(0, owners)[:, :, None]
        raw = scores(own, keys, distances[:, None], attention)  # [blocks, heads, 1, BLOCK]

        # Selecting and adding by index, as a product with a 0 would spread one sequence's NaN.
        is_own = (self._range(len(queries))[:, None] == owners)[..., None]
        peaks = torch.where(is_own, raw.amax((2, 3)), -torch.inf).amax(1)
        weights = (raw - peaks.index_select(0, owners)[..., None, None]).exp()
        parts = torch.cat([weighted(weights, values).float(), weights.sum(-1, keepdim=True)], -1)
        sums = parts.new_zeros(len(queries), *parts.shape[1:]).index_add_(0, owners, parts)
        # The peak's own weight is 1, so only a padding row's total is less.
        totals = sums[..., -1:].clamp(min=1)
        if attention.sinks is not None:
            totals = totals + (attention.sinks - peaks).exp()[..., None, None]
        return (sums[..., :-1] / totals).to(self.dtype)

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self.device)

    def _gather(
        self, cache: Tensor, attention: Attention, pages: Tensor, is_filled: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Keys and values as [groups, kv heads, slots, width], for `is_filled` [groups, slots]."""
        gathered = torch.unflatten(self.read_pages(cache, attention, pages), 1, is_filled.shape)
        gathered = gathered.masked_fill(~is_filled[..., None, None], 0)
        return self.keys_and_values(gathered.transpose(2, 3), attention)
