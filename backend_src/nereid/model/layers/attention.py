"""Multi-head and grouped-query attention."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nereid.model.cache import CacheOwner
from nereid.model.cache_layout import LayerCache, Pages, SharedPages
from nereid.model.cut import Cut
from nereid.model.layers.base import LayerContext, Sublayer, SublayerSpec
from nereid.model.layers.rope import Rope
from nereid.model.module_loader import ModuleLoader
from nereid.model.shard import Shard
from nereid.ops.interface import Attention, Matrix, Norm, Ops


@dataclass(frozen=True)
class SelfAttention(Sublayer):
    qkv: Matrix
    attention: Attention
    attention_gate: Matrix | None
    attention_out: Matrix

    @property
    def cache_owners(self) -> tuple[CacheOwner, ...]:
        return (self.attention,)

    def mix(self, ops: Ops, x: Tensor, context: LayerContext) -> Tensor:
        mixed = ops.attend(ops.linear(x, self.qkv), self.attention, context.cache[0], context.batch)
        if self.attention_gate:
            return ops.gate(mixed, ops.linear(x, self.attention_gate), "sigmoid")
        return mixed

    def project(self, ops: Ops, x: Tensor, total: Tensor | None) -> Tensor:
        return ops.linear(x, self.attention_out, total)


class QueryScaling(NamedTuple):
    """Queries are multiplied by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int

    def table(self, length: int) -> Tensor:
        return 1 + self.beta * (torch.arange(length) // self.period).float().log1p()


@dataclass(frozen=True)
class AttentionSpec(SublayerSpec):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int | None = None
    softcap: float | None = None
    slopes: tuple[float, ...] | None = None  # ALiBi's, for each head
    query_scaling: QueryScaling | None = None
    kv_layer: int | None = None  # an earlier layer, whose keys and values it reads
    norms_values: bool = False  # values pass through an RMSNorm without a gain
    output_gate: bool = False  # each head's query is followed by a gate for its output
    inputs: int | None = None  # the width of what it reads, if that is not the hidden size
    qkv_bias: bool = False
    out_bias: bool = False
    # Tensor names. `qkv` is three modules to be stacked, or one that holds all three.
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qkv_by_head: bool = False  # each head's query, key and value lie together
    out: str = "self_attn.o_proj"
    query_key_norms: tuple[str, str] | None = None
    sinks: str | None = None

    def cache(self, shard: Shard) -> LayerCache:
        if self.kv_layer is not None:
            return SharedPages(self.kv_layer)
        return Pages(self.window, len(shard.heads(self.heads, self.kv_heads)[1]), self.head_dim)

    def products(self, hidden_size: int) -> int:
        heads = (2 + self.output_gate) * self.heads + 2 * self.kv_heads * (self.kv_layer is None)
        return hidden_size * heads * self.head_dim

    @property
    def attention_products(self) -> int:
        return 2 * self.heads * self.head_dim

    def build(self, loader: ModuleLoader, at: str) -> SelfAttention:
        heads, kv_heads = loader.shard.heads(self.heads, self.kv_heads)
        dim, inputs, gate = self.head_dim, self.inputs or loader.hidden_size, None
        queries = outputs = Cut.of_heads(self.heads, heads, dim)
        if self.output_gate:
            queries, gates = Cut.interleaved(self.heads, heads, [dim, dim])
            key = f"{at}{self.qkv[0]}.output_gate"
            gate = loader.linear(at, self.qkv[:1], [gates], inputs, self.qkv_bias, key=key)
        keys = Cut.of_heads(self.kv_heads, kv_heads, dim)
        modules, parts = self.qkv, [queries, keys, keys]
        if self.qkv_by_head:
            parts = [Cut.union(Cut.interleaved(self.heads, heads, [dim] * 3))]
        if self.kv_layer is not None:
            loader.drop(at, *self.qkv[1:], *(self.query_key_norms or ())[1:])
            modules, parts = modules[:1], parts[:1]
        return SelfAttention(
            loader.linear(at, modules, parts, inputs, self.qkv_bias),
            self._attention(loader, at, heads, len(kv_heads)),
            gate,
            loader.linear(at, (self.out,), [loader.hidden_size], outputs, self.out_bias),
        )

    def _attention(self, loader: ModuleLoader, at: str, heads: range, kv_heads: int) -> Attention:
        dim, shares_kv = self.head_dim, self.kv_layer is not None
        query_norm = key_norm = value_norm = slopes = sinks = query_scales = None
        if self.query_key_norms:
            query_norm = loader.norm(at + self.query_key_norms[0], dim)
            key_norm = None if shares_kv else loader.norm(at + self.query_key_norms[1], dim)
        if self.norms_values:
            ones = loader.constant(f"ones.{dim}", partial(torch.ones, dim), exact=False)
            value_norm = Norm(ones, None, loader.spec.norm.eps, centered=False)
        if self.slopes:
            own = self.slopes[heads.start : heads.stop]
            slopes = loader.constant("slopes", partial(torch.tensor, own))
        if self.sinks:
            sinks = loader.vector(at + self.sinks, Cut(self.heads, [heads]))
        if self.query_scaling:
            table = partial(self.query_scaling.table, loader.spec.context_length)
            query_scales = loader.constant("query_scales", table)
        return Attention(
            heads=len(heads),
            kv_heads=kv_heads,
            head_dim=dim,
            scale=self.scale,
            window=self.window,
            rotary=loader.rotary(self.rope) if self.rope else None,
            query_norm=query_norm,
            key_norm=key_norm,
            softcap=self.softcap,
            slopes=slopes,
            value_norm=value_norm,
            sinks=sinks,
            query_scales=query_scales,
            shares_kv=shares_kv,
            sees_ahead=bool(loader.spec.images and loader.spec.images.two_way),
        )
