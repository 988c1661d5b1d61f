"""A model's cache on its device: the pool of KV pages, and the slots of recurrent states."""

from collections.abc import Sequence

from torch import Tensor

from nereid.model.cache_layout import CacheLayout
from nereid.ops.interface import Attention, Convolution, Ops, Recurrence

CacheOwner = Attention | Convolution | Recurrence


class Cache:
    def __init__(
        self,
        ops: Ops,
        layout: CacheLayout,
        owners: Sequence[Sequence[CacheOwner]],
        pages: int,
        states: int,
    ) -> None:
        """`owners` has, for each layer, the arguments of its ops that cache something."""
        self._ops = ops
        self._shapes = [
            (len(table.layers), owner)
            for table in layout.tables
            for layer in table.layers[:1]
            for owner in owners[layer]
            if isinstance(owner, Attention)
        ]
        self.tables = ops.kv_caches(self._shapes, pages) if self._shapes else []
        self.layers: list[tuple[Tensor, ...]] = []  # a tensor for each of a layer's owners
        for layer, own in enumerate(owners):
            table, place = layout.places.get(layer, (0, 0))
            tensors = (
                self.tables[table][place]
                if isinstance(owner, Attention)
                else ops.state_cache(states, owner)
                for owner in own
            )
            self.layers.append(tuple(tensors))

    def move(self, table: int, moves: list[tuple[int, int]]) -> None:
        """Copies (from, to) slots in the layers of one page table."""
        if moves and self.tables:
            self._ops.move(self.tables[table], self._shapes[table][1], moves)
