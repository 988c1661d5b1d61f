"""What the gated delta net and Mamba2 share: a short convolution, and then a recurrence."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nereid.model.cache import CacheOwner
from nereid.model.cache_layout import FixedState
from nereid.model.cut import Cut
from nereid.model.layers.base import LayerContext, Sublayer, SublayerSpec
from nereid.model.module_loader import ModuleLoader
from nereid.model.shard import Shard
from nereid.ops.interface import Convolution, Matrix, Norm, Ops, Recurrence


@dataclass(frozen=True)
class LinearAttention(Sublayer):
    qkv: Matrix
    steps: Matrix
    gates: Matrix
    convolution: Convolution
    recurrence: Recurrence
    norm: Norm
    out: Matrix

    @property
    def cache_owners(self) -> tuple[CacheOwner, ...]:
        return self.convolution, self.recurrence

    def recur(self, ops: Ops, x: Tensor, context: LayerContext) -> Tensor:
        (last_inputs, states), batch = context.cache, context.batch
        qkv = ops.convolve(ops.linear(x, self.qkv), self.convolution, last_inputs, batch)
        return ops.recur(qkv, ops.linear(x, self.steps), self.recurrence, states, batch)

    def project(self, ops: Ops, x: Tensor, total: Tensor | None) -> Tensor:
        return ops.linear(x, self.out, total)


@dataclass(frozen=True)
class LinearAttentionSpec(SublayerSpec):
    module: str
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    def cache(self, shard: Shard) -> FixedState:
        heads, key_heads = map(len, shard.heads(self.heads, self.key_heads))
        channels = 2 * key_heads * self.key_dim + heads * self.value_dim
        return FixedState(heads * self.key_dim * self.value_dim + (self.taps - 1) * channels)

    def products(self, hidden_size: int) -> int:
        values = self.heads * self.value_dim
        matrices = hidden_size * (2 * self.key_heads * self.key_dim + 3 * values)
        return matrices + 4 * values * self.key_dim

    def cuts(self, shard: Shard) -> tuple[Cut, Cut, Cut]:
        """This rank's part of the heads, of the keys' or queries' columns, and of the values'."""
        heads, key_heads = shard.heads(self.heads, self.key_heads)
        return (
            Cut(self.heads, [heads]),
            Cut.of_heads(self.key_heads, key_heads, self.key_dim),
            Cut.of_heads(self.heads, heads, self.value_dim),
        )

    def recurrence(self, loader: ModuleLoader, at: str, skip: str | None) -> Recurrence:
        heads, keys, _ = self.cuts(loader.shard)
        return Recurrence(
            heads=heads.width,
            key_heads=keys.width // self.key_dim,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            rates=loader.vector(f"{at}A_log", heads, lambda logs: -torch.exp(logs)),
            step_bias=loader.vector(f"{at}dt_bias", heads),
            skip=loader.vector(at + skip, heads) if skip else None,
        )
