"""Per-layer embeddings: each token has a short vector for each layer, which that layer gates."""

from dataclasses import dataclass

from torch import Tensor

from nereid.model.layers.base import LayerContext, Sublayer, SublayerSpec
from nereid.model.module_loader import ModuleLoader
from nereid.model.shard import Shard
from nereid.ops.interface import Activation, Matrix, Norm, Ops


@dataclass(frozen=True)
class LayerInputs:
    """Makes the vectors of all layers at once, from a table and from the usual embedding."""

    size: int
    table: Matrix
    projection: Matrix
    norm: Norm
    shard: Shard

    @classmethod
    def load(cls, loader: ModuleLoader, size: int) -> "LayerInputs":
        layers, hidden = len(loader.spec.layers), loader.hidden_size
        module = "embed_tokens_per_layer"
        table = loader.table(module, loader.spec.vocab_size, layers * size)
        projection = loader.linear("", ("per_layer_model_projection",), [layers * size], hidden)
        # The sum of the two is divided by sqrt(2), and the projection by sqrt(hidden) before its
        # norm, which only the norm's epsilon notices.
        gain = loader.vector(
            "per_layer_projection_norm.weight", size, lambda x: x.repeat(layers) / 2**0.5, False
        )
        norm = Norm(gain, None, loader.spec.norm.eps * hidden, centered=False, groups=layers)
        return cls(size, loader.placer.matrix((module,), [table]), projection, norm, loader.shard)

    def of_all_layers(self, ops: Ops, tokens: Tensor, embedded: Tensor) -> Tensor:
        looked_up = ops.lookup(self.table, tokens, scale=(self.size / 2) ** 0.5)
        looked_up = self.shard.add_up(ops, looked_up)  # the other ranks' table is all zeros
        return ops.norm(ops.linear(embedded, self.projection), self.norm, looked_up)

    def of_layer(self, ops: Ops, all_layers: Tensor, layer: int) -> Tensor:
        """This rank's columns of one layer's vectors."""
        own, start = self.shard.columns(self.size), layer * self.size
        return ops.columns(all_layers, start + own.start, start + own.stop)


@dataclass(frozen=True)
class LayerInputGate(Sublayer):
    input_gates: Matrix
    activation: Activation
    input_out: Matrix

    def mix(self, ops: Ops, x: Tensor, context: LayerContext) -> Tensor:
        assert context.layer_input is not None
        return ops.gate(context.layer_input, ops.linear(x, self.input_gates), self.activation)

    def project(self, ops: Ops, x: Tensor, total: Tensor | None) -> Tensor:
        return ops.linear(x, self.input_out, total)


@dataclass(frozen=True)
class LayerInputGateSpec(SublayerSpec):
    size: int
    activation: Activation

    def products(self, hidden_size: int) -> int:
        return 3 * hidden_size * self.size  # with its share of `LayerInputs.projection`

    def build(self, loader: ModuleLoader, at: str) -> LayerInputGate:
        hidden, own = loader.hidden_size, loader.columns(self.size)
        return LayerInputGate(
            loader.linear(at, ("per_layer_input_gate",), [own], hidden),
            self.activation,
            loader.linear(at, ("per_layer_projection",), [hidden], own),
        )
