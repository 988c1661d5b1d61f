"""The decoder: packed tokens in, logits out."""

from dataclasses import dataclass

from torch import Tensor

from nereid.model.spec import DecoderSpec
from nereid.ops.interface import Attention, Batch, Matrix, Norm, Ops


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix


@dataclass(frozen=True)
class Decoder:
    spec: DecoderSpec
    ops: Ops
    embedding: Matrix
    positions: Matrix | None
    layers: list[Layer]
    final_norm: Norm
    head: Matrix

    def forward(self, batch: Batch, caches: list[Tensor]) -> Tensor:
        """Returns [len(batch.logit_rows), vocabulary]."""
        ops = self.ops
        hidden = ops.lookup(self.embedding, batch.tokens)
        if self.positions:
            hidden = ops.lookup(self.positions, batch.positions, residual=hidden)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = ops.linear(ops.norm(hidden, layer.attention_norm), layer.qkv)
            x = ops.attend(x, layer.attention, cache, batch)
            if layer is self.layers[-1]:
                # Every key and value is cached by now, so the other rows have no further use.
                x, hidden = ops.select(x, batch.logit_rows), ops.select(hidden, batch.logit_rows)
            hidden = ops.linear(x, layer.attention_out, residual=hidden)
            x = ops.linear(ops.norm(hidden, layer.mlp_norm), layer.mlp_in)
            x = ops.activate(x, self.spec.activation, self.spec.gated_mlp)
            hidden = ops.linear(x, layer.mlp_out, residual=hidden)
        return ops.linear(ops.norm(hidden, self.final_norm), self.head)
