"""A KV pool in the one form that Gaudi's compiler writes in place.

The bridge keeps a write in place only if it is an `index_copy_` on an input of the graph itself.
After an indexed assignment, or a write through a view, it copies the layer's whole pool. So a
layer's cache is tensors of its own, with a row for each slot.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from nereid.ops.interface import PAGE_SIZE, Attention
from nereid.ops.static import StaticOps


class InPlaceCacheOps(StaticOps):
    """A table's cache is a list of its layers', and a layer's is a tuple of [slots, values].

    Side by side, the rows of a layer's tensors are a slot's keys and then its values.
    """

    def kv_cache(self, layers: int, pages: int, attention: Attention) -> Any:
        return self.kv_caches([(layers, attention)], pages)[0]

    def kv_caches(self, tables: list[tuple[int, Attention]], pages: int) -> list[Any]:
        """Tables share the pool, so it is cut wherever a layer of any table ends.

        A layer has several tensors only if another table's layers are of a different width.
        """
        sizes = [(layers, self.slot_shape(attention).numel()) for layers, attention in tables]
        cuts = sorted({layer * width for layers, width in sizes for layer in range(layers + 1)})
        pool = {
            start: torch.empty(
                pages * PAGE_SIZE, stop - start, device=self.device, dtype=self.kv_dtype
            )
            for start, stop in pairwise(cuts)
        }
        return [
            [tuple(pool[start] for start in pool if start // width == n) for n in range(layers)]
            for layers, width in sizes
        ]

    def write_slots(self, cache: Any, slots: Tensor, new: Tensor) -> None:
        rows = new.transpose(0, 1).flatten(1)
        parts = torch.split(rows, [tensor.shape[1] for tensor in cache], 1)
        for tensor, part in zip(cache, parts, strict=True):
            tensor.index_copy_(0, slots.long(), part)

    def read_pages(self, cache: Any, attention: Attention, pages: Tensor) -> Tensor:
        parts = [each.view(-1, PAGE_SIZE, each.shape[1]).index_select(0, pages) for each in cache]
        rows = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        return rows.view(-1, *self.slot_shape(attention)).transpose(0, 1)

    def move(self, cache: Any, attention: Attention, moves: list[tuple[int, int]]) -> None:
        sources, targets = torch.tensor(moves).to(self.device, non_blocking=True).T
        for layer in cache:
            for tensor in layer:
                tensor.index_copy_(0, targets, tensor.index_select(0, sources))
