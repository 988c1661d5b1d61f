"""The dense feed-forward network."""

from dataclasses import dataclass

from torch import Tensor

from nereid.model.layers.base import Sublayer, SublayerSpec
from nereid.model.module_loader import ModuleLoader
from nereid.ops.interface import Activation, Matrix, Ops


@dataclass(frozen=True)
class Mlp(Sublayer):
    mlp_in: Matrix
    activation: Activation
    gated: bool
    mlp_out: Matrix

    def project(
        self, ops: Ops, x: Tensor, total: Tensor | None, row_gates: Tensor | None = None
    ) -> Tensor:
        """The sigmoid of a row's gate scales its output."""
        inner = ops.activate(ops.linear(x, self.mlp_in), self.activation, self.gated)
        if row_gates is not None:
            inner = ops.gate(inner, row_gates, "sigmoid")
        return ops.linear(inner, self.mlp_out, total)


@dataclass(frozen=True)
class MlpSpec(SublayerSpec):
    size: int
    activation: Activation
    gated: bool = True
    bias: bool = False
    # Tensor names. The last module is the output's, and those before it are stacked.
    at: str = "mlp."
    modules: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")

    def products(self, hidden_size: int) -> int:
        return (2 + self.gated) * hidden_size * self.size

    def build(self, loader: ModuleLoader, at: str) -> Mlp:
        at, hidden, inner = at + self.at, loader.hidden_size, loader.columns(self.size)
        first = loader.linear(at, self.modules[:-1], [inner] * (1 + self.gated), hidden, self.bias)
        second = loader.linear(at, self.modules[-1:], [hidden], inner, self.bias)
        return Mlp(first, self.activation, self.gated, second)
