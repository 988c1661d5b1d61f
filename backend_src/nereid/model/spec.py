"""Everything in which one model family differs from another."""

from dataclasses import dataclass

from torch import Tensor

from nereid.ops.interface import Activation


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

    @property
    def kv_values_per_token(self) -> int:
        return 2 * len(self.layers) * self.kv_heads * self.head_dim
