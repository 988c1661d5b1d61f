"""A short causal convolution between two gates."""

from dataclasses import dataclass

from torch import Tensor

from nereid.model.cache import CacheOwner
from nereid.model.cache_layout import FixedState
from nereid.model.cut import Cut
from nereid.model.layers.base import LayerContext, Sublayer, SublayerSpec
from nereid.model.module_loader import ModuleLoader
from nereid.model.shard import Shard
from nereid.ops.interface import Convolution, Matrix, Ops


@dataclass(frozen=True)
class ShortConvolution(Sublayer):
    gated_inputs: Matrix
    convolution: Convolution
    gates: Matrix
    out: Matrix

    @property
    def cache_owners(self) -> tuple[CacheOwner, ...]:
        return (self.convolution,)

    def mix(self, ops: Ops, x: Tensor, context: LayerContext) -> Tensor:
        inputs = ops.activate(ops.linear(x, self.gated_inputs), "identity", gated=True)
        mixed = ops.convolve(inputs, self.convolution, context.cache[0], context.batch)
        return ops.gate(mixed, ops.linear(x, self.gates), "identity")

    def project(self, ops: Ops, x: Tensor, total: Tensor | None) -> Tensor:
        return ops.linear(x, self.out, total)


@dataclass(frozen=True)
class ShortConvolutionSpec(SublayerSpec):
    channels: int
    taps: int
    bias: bool

    def cache(self, shard: Shard) -> FixedState:
        return FixedState((self.taps - 1) * len(shard.columns(self.channels)))

    def products(self, hidden_size: int) -> int:
        return 4 * hidden_size * self.channels

    def build(self, loader: ModuleLoader, at: str) -> ShortConvolution:
        at, hidden, own = f"{at}conv.", loader.hidden_size, loader.columns(self.channels)
        first_gates, gates, inputs = Cut.side_by_side([own] * 3)
        return ShortConvolution(
            loader.linear(at, ("in_proj",), [Cut.union([first_gates, inputs])], hidden, self.bias),
            loader.convolution(f"{at}conv", own, self.taps, self.bias, silu=False),
            loader.linear(at, ("in_proj",), [gates], hidden, self.bias, key=f"{at}in_proj.gates"),
            loader.linear(at, ("out_proj",), [hidden], own, self.bias),
        )
