"""A model's description: its sizes, its layers and the names of its tensors. A family makes one."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

from nereid.model.cache_layout import CacheLayout
from nereid.model.layers.base import SublayerSpec
from nereid.model.layers.block import LayerSpec
from nereid.model.shard import WHOLE, Shard

Kind = TypeVar("Kind", bound=SublayerSpec)


@dataclass(frozen=True)
class TensorNames:
    """Where a checkpoint keeps what is outside the layers. A sublayer names its own tensors."""

    prefix: str = "model."  # some checkpoints leave it out, and the other names are without it
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    layer: str = "layers.{}."
    positions: str | None = None
    embedding_norm: str | None = None
    transposed: bool = False  # a layer's weights are stored [inputs, outputs]
    ignored: tuple[str, ...] = ("rotary_emb.inv_freq",)  # endings of old checkpoints' buffers
    foreign: str | None = None  # a regular expression for modules that are no part of the decoder
    renames: tuple[tuple[str, str], ...] = ()  # regular expressions, and what replaces them

    def renamed(self, name: str) -> str:
        """The decoder's name for a checkpoint's tensor, which is given without the prefix."""
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        return name


@dataclass(frozen=True)
class NormSpec:
    eps: float
    centered: bool = False  # LayerNorm, with a bias, in place of RMSNorm
    offset: float = 0  # added to the stored gains


class MtpSpec(NamedTuple):
    """A layer for multi-token prediction, which a checkpoint may or may not come with."""

    at: str  # the prefix of all its tensors' names
    layer: LayerSpec
    layer_at: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


@dataclass(frozen=True)
class ImageSpec:
    """What the decoder does with an image's tokens."""

    two_way: bool = False  # they all see each other
    deep_layers: int = 0  # so many of the first layers have more features added to their outputs
    axes: tuple[int, ...] = ()  # for rotary on three axes, how many frequencies follow each
    table_rows: int = 0  # one more than the image tokens that a step can have


@dataclass(frozen=True)
class DecoderSpec:
    layers: tuple[LayerSpec, ...]
    vocab_size: int
    context_length: int
    hidden_size: int
    norm: NormSpec
    tied_head: bool
    names: TensorNames = TensorNames()
    learned_positions: int = 0
    embedding_scale: float = 1
    layer_input_size: int = 0  # the width of per-layer embeddings, if it has them
    logit_scale: float = 1
    logit_softcap: float | None = None
    mtp: MtpSpec | None = None
    images: ImageSpec | None = field(default=None, compare=False)  # set if images are served

    @cached_property
    def cache(self) -> CacheLayout:
        return self.cache_of(WHOLE)

    def cache_of(self, shard: Shard) -> CacheLayout:
        """The cache's layout on one rank. Refuses more ranks than a layer has heads."""
        whole, own = ([layer.cache(each) for layer in self.layers] for each in (WHOLE, shard))
        return CacheLayout(whole, own)

    @property
    def sublayers(self) -> list[SublayerSpec]:
        return [block.sublayer for layer in self.layers for block in layer.blocks]

    def find(self, kind: type[Kind]) -> list[Kind]:
        return [each for each in self.sublayers if isinstance(each, kind)]

    @property
    def products(self) -> int:
        """About how many multiplications a token takes in all layers, apart from attention's."""
        return sum(each.products(self.hidden_size) for each in self.sublayers)

    @property
    def attention_cost_position(self) -> float:
        """The position at which a token's attention takes as many multiplications as the rest."""
        attention = sum(each.attention_products for each in self.sublayers)
        return self.products / attention if attention else math.inf
