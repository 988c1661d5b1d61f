"""The gated delta net: linear attention whose state forgets what a new key replaces."""

from dataclasses import dataclass

from torch import Tensor

from nereid.model.cut import Cut
from nereid.model.layers.base import LayerContext
from nereid.model.layers.linear_attention import LinearAttention, LinearAttentionSpec
from nereid.model.module_loader import ModuleLoader
from nereid.model.shard import Shard
from nereid.ops.interface import Matrix, Norm, Ops


class DeltaNet(LinearAttention):
    def mix(self, ops: Ops, x: Tensor, context: LayerContext) -> Tensor:
        mixed = ops.norm(self.recur(ops, x, context), self.norm)
        return ops.gate(mixed, ops.linear(x, self.gates), "silu")


@dataclass(frozen=True)
class DeltaNetSpec(LinearAttentionSpec):
    by_key_head: bool  # two modules hold all the projections, with each key head's rows together

    def build(self, loader: ModuleLoader, at: str) -> DeltaNet:
        at, (heads, keys, values) = f"{at}{self.module}.", self.cuts(loader.shard)
        channels = Cut.end_to_end([keys, keys, values])
        if self.by_key_head:
            qkv, steps, gates = self._grouped_projections(loader, at)
        else:
            hidden = loader.hidden_size
            qkv = loader.linear(at, ("in_proj_qkv",), [channels], hidden)
            steps = loader.linear(at, ("in_proj_a", "in_proj_b"), [heads, heads], hidden)
            gates = loader.linear(at, ("in_proj_z",), [values], hidden)
        gain = loader.vector(
            f"{at}norm.weight", self.value_dim, lambda one: one.repeat(heads.width), exact=False
        )
        return DeltaNet(
            qkv,
            steps,
            gates,
            loader.convolution(f"{at}conv1d", channels, self.taps, biased=False, silu=True),
            self.recurrence(loader, at, skip=None),
            Norm(gain, None, loader.spec.norm.eps, centered=False, groups=heads.width),
            loader.linear(at, ("out_proj",), [loader.hidden_size], values),
        )

    def _grouped_projections(self, loader: ModuleLoader, at: str) -> tuple[Matrix, Matrix, Matrix]:
        hidden, shard, key, value = loader.hidden_size, loader.shard, self.key_dim, self.value_dim
        *qkv, gates = self._grouped_cuts(shard, [key, key], [value, value])
        betas, steps = self._grouped_cuts(shard, [], [1, 1])
        return (
            loader.linear(at, ("in_proj_qkvz",), [Cut.union(qkv)], hidden),
            loader.linear(at, ("in_proj_ba",), [Cut.union([steps, betas])], hidden),
            loader.linear(at, ("in_proj_qkvz",), [gates], hidden, key=f"{at}in_proj_z"),
        )

    def _grouped_cuts(self, shard: Shard, shared: list[int], own: list[int]) -> list[Cut]:
        """Cuts a matrix in which each key head has `shared` widths, then `own` for each head."""
        (heads, key_heads), group = shard.heads(self.heads, self.key_heads), self.group
        cuts = Cut.interleaved(self.key_heads, key_heads, [*shared, *(group * n for n in own)])
        # Ranks that share a key head each keep only some of its heads.
        first, count = heads.start % group, min(group, len(heads))
        for index, width in enumerate(own, len(shared)):
            kept = [rows[first * width :][: count * width] for rows in cuts[index].kept]
            cuts[index] = cuts[index]._replace(kept=kept)
        return cuts

    @property
    def group(self) -> int:
        return self.heads // self.key_heads
