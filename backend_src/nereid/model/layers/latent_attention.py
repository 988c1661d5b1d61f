"""Multi-head latent attention, which caches one compressed vector a token for all heads."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from nereid.model.cache import CacheOwner
from nereid.model.cache_layout import Pages
from nereid.model.cut import Cut
from nereid.model.layers.base import LayerContext, Sublayer, SublayerSpec
from nereid.model.layers.rope import Rope
from nereid.model.module_loader import ModuleLoader
from nereid.model.shard import Shard
from nereid.model.weights.source import MatrixSource
from nereid.ops.interface import Attention, Matrix, Norm, Ops

NORM_EPS = 1e-6


class LatentProjections(NamedTuple):
    query_down: tuple[Matrix, Norm] | None
    down: Matrix
    into: Matrix
    out_of: Matrix


@dataclass(frozen=True)
class LatentAttention(Sublayer):
    """Queries are taken into the latent's space and results out of it, so no key is ever made."""

    qkv: Matrix  # only the queries
    latent: LatentProjections
    attention: Attention
    attention_out: Matrix

    @property
    def cache_owners(self) -> tuple[CacheOwner, ...]:
        return (self.attention,)

    def mix(self, ops: Ops, x: Tensor, context: LayerContext) -> Tensor:
        latents = ops.linear(x, self.latent.down)
        if self.latent.query_down:
            matrix, norm = self.latent.query_down
            x = ops.norm(ops.linear(x, matrix), norm)
        queries = ops.per_head(ops.linear(x, self.qkv), self.latent.into)
        return ops.attend(queries, self.attention, context.cache[0], context.batch, latents)

    def project(self, ops: Ops, x: Tensor, total: Tensor | None) -> Tensor:
        return ops.linear(ops.per_head(x, self.latent.out_of), self.attention_out, total)


@dataclass(frozen=True)
class LatentAttentionSpec(SublayerSpec):
    heads: int
    scale: float
    rope: Rope
    size: int  # of the latent
    query_size: int | None  # of the queries' own latent
    # The widths of one head's key, rotated part and value, as the checkpoint has them.
    key_dim: int
    rope_dim: int
    value_dim: int
    paired_rope: bool  # neighbours turn together, not the two halves
    bias: bool

    def cache(self, shard: Shard) -> Pages:
        shard.heads(self.heads, 1)  # refuses too many ranks
        return Pages(None, 1, self.size + self.rope_dim, sides=1)

    def products(self, hidden_size: int) -> int:
        widths = self.key_dim + self.rope_dim + self.value_dim
        latents = self.size * self.heads * (self.key_dim + self.value_dim)
        return hidden_size * (self.heads * widths + self.size + self.rope_dim) + latents

    @property
    def attention_products(self) -> int:
        return self.heads * (2 * self.size + self.rope_dim)

    def build(self, loader: ModuleLoader, at: str) -> LatentAttention:
        at, hidden = f"{at}self_attn.", loader.hidden_size
        heads, width = loader.shard.heads(self.heads, 1)[0], self.size + self.rope_dim
        module, inputs, query_down = "q_proj", hidden, None
        if size := self.query_size:
            matrix = loader.linear(at, ("q_a_proj",), [size], hidden, self.bias)
            query_down = matrix, loader.norm(f"{at}q_a_layernorm", size, eps=NORM_EPS)
            module, inputs = "q_b_proj", size
        rows = Cut.of_heads(self.heads, heads, self.key_dim + self.rope_dim)
        order = self._order(len(heads), self.key_dim)
        queries = loader.linear(at, (module,), [rows], inputs, False, order)
        order = self._order(1, self.size)
        down = loader.linear(at, ("kv_a_proj_with_mqa",), [width], hidden, self.bias, order)

        up, step = f"{at}kv_b_proj", self.key_dim + self.value_dim
        stored = loader.claim(f"{up}.weight", self.heads * step, self.size)
        each = [range(head * step, (head + 1) * step) for head in heads]
        keys = [MatrixSource.of(stored, None, own[: self.key_dim], transposed=True) for own in each]
        values = [MatrixSource.of(stored, own[self.key_dim :]) for own in each]
        into = loader.placer.matrix((f"{up}.keys", up), keys)
        out_of = loader.placer.matrix((f"{up}.values", up), values)

        attention = Attention(
            heads=len(heads),
            kv_heads=1,
            head_dim=width,
            scale=self.scale,
            window=None,
            rotary=loader.rotary(self.rope),
            query_norm=None,
            key_norm=loader.norm(f"{at}kv_a_layernorm", self.size, eps=NORM_EPS),
            latent=self.size,
        )
        columns = Cut.of_heads(self.heads, heads, self.value_dim)
        out = loader.linear(at, ("o_proj",), [hidden], columns, self.bias)
        projections = LatentProjections(query_down, down, into, out_of)
        return LatentAttention(queries, projections, attention, out)

    def _order(self, heads: int, unrotated: int) -> list[int] | None:
        """Gives the row order that parts each head's rotary pairs into halves, if it has pairs."""
        width = unrotated + self.rope_dim
        one = [*range(unrotated), *range(unrotated, width, 2), *range(unrotated + 1, width, 2)]
        every = [head * width + row for head in range(heads) for row in one]
        return every if self.paired_rope else None
