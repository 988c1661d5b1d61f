"""The decoder: packed tokens in, hidden states out. `head` turns a state into logits."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from nereid.model.shard import WHOLE, Shard
from nereid.model.spec import DecoderSpec
from nereid.ops.interface import Activation, Attention, Batch, Matrix, Norm, Ops


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None
    qkv: Matrix
    attention: Attention
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix
    activation: Activation
    gated: bool
    mlp_out: Matrix
    shard: Shard = WHOLE

    def forward(
        self, ops: Ops, x: Tensor, residual: Tensor, cache: Tensor, batch: Batch, is_last: bool
    ) -> Tensor:
        if self.attention_norm:
            x = ops.norm(x, self.attention_norm)
        x = ops.attend(ops.linear(x, self.qkv), self.attention, cache, batch)
        if is_last:
            # Every key and value is cached by now, so the other rows have no further use.
            x, residual = ops.select(x, batch.output_rows), ops.select(residual, batch.output_rows)
        hidden = self.shard.project(ops, x, self.attention_out, residual)
        x = ops.linear(ops.norm(hidden, self.mlp_norm), self.mlp_in)
        x = ops.activate(x, self.activation, self.gated)
        return self.shard.project(ops, x, self.mlp_out, hidden)


@dataclass(frozen=True)
class Decoder:
    spec: DecoderSpec
    ops: Ops
    embedding: Matrix
    positions: Matrix | None
    layers: list[Layer]
    final_norm: Norm
    head: Matrix
    run_layer: Callable[..., Tensor] = Layer.forward  # compiled once, for all layers

    def kv_cache(self, pages: int) -> Tensor:
        return self.ops.kv_cache(len(self.layers), pages, self.layers[0].attention)

    def move(self, cache: Tensor, moves: list[tuple[int, int]]) -> None:
        self.ops.move(cache, self.layers[0].attention, moves)

    def forward(self, batch: Batch, cache: Tensor, taps: tuple[int, ...] = ()) -> list[Tensor]:
        """For the batch's output rows: the final state, then the input of each tapped layer."""
        ops, tapped = self.ops, {}
        hidden = ops.lookup(self.embedding, batch.tokens)
        if self.positions:
            hidden = ops.lookup(self.positions, batch.positions, residual=hidden)
        hidden = self.layers[0].shard.add_up(ops, hidden)  # the other ranks' table is all zeros
        for index, layer in enumerate(self.layers):
            if index in taps:
                tapped[index] = ops.select(hidden, batch.output_rows)
            is_last = layer is self.layers[-1]
            hidden = self.run_layer(layer, ops, hidden, hidden, cache[index], batch, is_last)
        return [ops.norm(hidden, self.final_norm), *(tapped[index] for index in taps)]
