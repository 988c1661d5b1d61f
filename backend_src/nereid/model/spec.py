"""Everything in which one model family differs from another."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from nereid.ops.interface import Activation, Routing

MOST_TABLES = 8  # about; each costs the host some work in every step


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # [head_dim / 2]
    amplitude: float


@dataclass(frozen=True)
class LatentNames:
    query_down: str
    query_norm: str
    query_up: str  # without these three, `Names.qkv` makes the queries
    down: str
    norm: str
    up: str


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
    embedding_norm: str | None = None
    post_norms: tuple[str, str] | None = None  # for the outputs of attention and of the MLP
    qkv_by_head: bool = False  # each head's query, key and value lie together
    latent: LatentNames | None = None
    mixture: str = "mlp"  # holds `gate`, `experts.<number>` and `shared_experts`
    expert: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # Regular expressions for the beginnings of names.
    wrapper: str | None = None  # to be left out
    foreign: str | None = None  # of modules that are to be ignored whole


@dataclass(frozen=True)
class LayerSpec:
    scale: float
    window: int | None = None
    is_local: bool = False  # it takes `local_rope`
    is_sparse: bool = False  # the mixture takes the place of its MLP


@dataclass(frozen=True)
class MixtureSpec:
    count: int
    size: int  # of each expert's MLP
    routing: Routing
    shared_size: int = 0  # of an MLP that every token takes too
    biased: bool = False  # the checkpoint has the routing's bias


@dataclass(frozen=True)
class LatentSpec:
    """The decoder then has one KV head, of `size + rope_dim`."""

    size: int
    query_size: int | None  # of the queries' own latent
    # Of a head, as the checkpoint has it.
    key_dim: int
    rope_dim: int
    value_dim: int
    paired_rope: bool  # neighbours turn together, not the two halves
    norm_eps: float = 1e-6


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
    local_rope: Rope | None = None
    slopes: tuple[float, ...] | None = None  # ALiBi's, for each head
    embedding_scale: float = 1
    norm_offset: float = 0  # added to the stored gains
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    mixture: MixtureSpec | None = None
    latent: LatentSpec | None = None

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
    def layer_products(self) -> int:
        """About how many multiplications a token takes in a layer's matrices."""
        mlp, mixture = self.mlp_size, self.mixture
        if mixture:
            mlp = mixture.size * mixture.routing.chosen + mixture.shared_size
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden_size * (attention + (3 if self.gated_mlp else 2) * mlp)

    @property
    def attention_cost_position(self) -> float:
        """The length at which a token's attention takes as many as that."""
        return self.layer_products / (2 * self.heads * self.head_dim)

    @property
    def kv_values_per_token(self) -> int:
        return (1 if self.latent else 2) * len(self.layers) * self.kv_heads * self.head_dim
