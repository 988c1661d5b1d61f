"""What each layer caches, and how the layers' pages are grouped into page tables.

Pool sizing, the scheduler and the runners know a model only by this.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

MAX_TABLES = 12  # a rough limit, since each page table costs the host work in every step


class Pages(NamedTuple):
    """Keys and values for each token, in the paged pool."""

    window: int | None
    kv_heads: int
    head_dim: int
    sides: int = 2  # 1 if the values are a part of the keys

    @property
    def values(self) -> int:
        return self.sides * self.kv_heads * self.head_dim


class SharedPages(NamedTuple):
    """The cache of a layer that has none of its own, and reads an earlier layer's pages."""

    layer: int


class FixedState(NamedTuple):
    """A recurrent state, of this many float32 values for a sequence of any length."""

    values: int


LayerCache = Pages | SharedPages | FixedState | None


class LayerGroup(NamedTuple):
    """The layers that share one page table."""

    window: int | None
    layers: list[int]


class CacheLayout:
    def __init__(self, whole: Sequence[LayerCache], own: Sequence[LayerCache]) -> None:
        """Takes each layer's cache in the whole model, and on this rank. Ranks group alike."""
        self.tables = _group(whole) or [LayerGroup(None, [])]
        self.windows = tuple(table.window for table in self.tables)
        # For each layer that has pages: its table, and its place among the table's layers.
        self.places = {
            layer: (number, place)
            for number, table in enumerate(self.tables)
            for place, layer in enumerate(table.layers)
        }
        for layer, cache in enumerate(whole):
            if isinstance(cache, SharedPages):
                self.places[layer] = self.places[cache.layer]
        values = [cache.values if isinstance(cache, Pages) else 0 for cache in own]
        self.token_values, self.widest_layer_values = sum(values), max(values)
        # Tables draw on one pool, so a page has room for the largest table's layers.
        self.slot_values = max(sum(values[n] for n in table.layers) for table in self.tables)
        self.state_values = sum(cache.values for cache in own if isinstance(cache, FixedState))

    def table_of(self, layer: int) -> int:
        return self.places[layer][0] if layer in self.places else 0


def _group(caches: Sequence[LayerCache]) -> list[LayerGroup]:
    """Groups layers of one window and shape into tables of like size, widest window first."""
    alike: dict[Pages, list[int]] = defaultdict(list)
    for layer, cache in enumerate(caches):
        if isinstance(cache, Pages):
            alike[cache].append(layer)
    totals = [pages.values * len(layers) for pages, layers in alike.items()]
    size = max(min(totals, default=0), sum(totals) / MAX_TABLES)
    tables = []
    for pages in sorted(alike, key=lambda pages: -(pages.window or 2**62)):
        layers, count = alike[pages], max(1, int(size // pages.values))
        tables += [
            LayerGroup(pages.window, layers[n : n + count]) for n in range(0, len(layers), count)
        ]
    return tables
