"""Mamba2, as linear attention: C, B and x are queries, keys and values; a group is a key head."""

from dataclasses import dataclass

from torch import Tensor

from nereid.model.cut import Cut
from nereid.model.layers.base import LayerContext
from nereid.model.layers.linear_attention import LinearAttention, LinearAttentionSpec
from nereid.model.module_loader import ModuleLoader
from nereid.model.shard import Shard
from nereid.ops.interface import Norm, Ops


@dataclass(frozen=True)
class Mamba2(LinearAttention):
    shard: Shard
    # This rank's columns, if ranks split a group. Its norm then needs the other ranks' too.
    own_columns: range | None

    def mix(self, ops: Ops, x: Tensor, context: LayerContext) -> Tensor:
        mixed = ops.gate(self.recur(ops, x, context), ops.linear(x, self.gates), "silu")
        if (own := self.own_columns) is None:
            return ops.norm(mixed, self.norm)
        padded = ops.columns(mixed, -own.start, len(self.norm.gain) - own.start)
        whole = ops.norm(self.shard.add_up(ops, padded), self.norm)
        return ops.columns(whole, own.start, own.stop)


@dataclass(frozen=True)
class Mamba2Spec(LinearAttentionSpec):
    bias: bool
    conv_bias: bool

    def build(self, loader: ModuleLoader, at: str) -> Mamba2:
        at, shard, hidden = f"{at}{self.module}.", loader.shard, loader.hidden_size
        heads, keys, values = self.cuts(shard)
        x, b, c = Cut.side_by_side([values, keys, keys])
        channels = Cut.union([c, b, x])
        gates, qkv, steps = (
            loader.linear(at, ("in_proj",), [rows], hidden, self.bias, key=f"{at}in_proj.{part}")
            for part, rows in enumerate(Cut.side_by_side([values, channels, heads]))
        )
        splits_group = shard.count > self.key_heads
        normed = Cut.of(values.size) if splits_group else values
        gain = loader.vector(f"{at}norm.weight", normed, exact=False)
        groups = self.key_heads * normed.width // normed.size
        return Mamba2(
            qkv,
            steps,
            gates,
            loader.convolution(f"{at}conv1d", channels, self.taps, self.conv_bias, silu=True),
            self.recurrence(loader, at, skip="D"),
            Norm(gain, None, loader.spec.norm.eps, centered=False, groups=groups),
            loader.linear(at, ("out_proj",), [hidden], values, self.bias),
            shard,
            values.kept[0] if splits_group else None,
        )
