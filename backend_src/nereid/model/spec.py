"""Everything in which one model family differs from another."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from nereid.ops.interface import Activation

MOST_TABLES = 8  # about; each costs the host some work in every step


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # [head_dim / 2]
    amplitude: float


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps each module. Those of a layer follow `layer`.

    A tuple names projections that are stacked into one matrix.
    """

    prefix: str  # some checkpoints leave it out
    embedding: str
    final_norm: str
    layer: str
    attention_norm: str
    qkv: tuple[str, ...]
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]
    mlp_out: str
    positions: str | None = None
    query_key_norms: tuple[str, str] | None = None
    transposed: bool = False  # a layer's weights are stored [inputs, outputs]
    ignored: tuple[str, ...] = ()  # endings of buffers that old checkpoints carry


@dataclass(frozen=True)
class LayerSpec:
    scale: float
    window: int | None = None


@dataclass(frozen=True)
class DecoderSpec:
    names: Names
    layers: tuple[LayerSpec, ...]
    vocab_size: int
    context_length: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    activation: Activation
    gated_mlp: bool
    norm_eps: float
    centered_norm: bool
    rope: Rope | None
    tied_head: bool
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    learned_positions: int = 0

    @cached_property
    def layers_a_table(self) -> int:
        """Layers with one window share page tables, in groups of one size, so one pool has all."""
        counts = Counter(layer.window for layer in self.layers).values()
        return max(min(counts), -(-len(self.layers) // MOST_TABLES))

    @cached_property
    def tables(self) -> list[tuple[int | None, list[int]]]:
        """Each page table's window and layers. The widest comes first."""
        tables = []
        for window in sorted({layer.window for layer in self.layers}, key=lambda w: -(w or 2**62)):
            own = [index for index, layer in enumerate(self.layers) if layer.window == window]
            size = self.layers_a_table
            tables += [(window, own[first : first + size]) for first in range(0, len(own), size)]
        return tables

    @cached_property
    def cache_places(self) -> dict[int, tuple[int, int]]:
        """Each layer's page table, and its place in the cache."""
        return {
            layer: (table, place)
            for table, (_, layers) in enumerate(self.tables)
            for place, layer in enumerate(layers)
        }

    @property
    def kv_values_per_token(self) -> int:
        return 2 * len(self.layers) * self.kv_heads * self.head_dim
