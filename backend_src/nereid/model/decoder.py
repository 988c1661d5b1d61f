"""The decoder: packed tokens in, hidden states out. `head` turns a state into logits."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from nereid.model.network import Network
from nereid.model.shard import WHOLE, Shard
from nereid.model.spec import DecoderSpec
from nereid.ops.interface import Activation, Attention, Batch, Forward, Matrix, Norm, Ops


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
class Decoder(Network):
    spec: DecoderSpec
    ops: Ops
    embedding: Matrix
    positions: Matrix | None
    layers: list[Layer]
    final_norm: Norm
    head: Matrix
    run_layer: Callable[..., Tensor] = Layer.forward  # compiled once, for all layers

    def kv_cache(self, pages: int) -> Tensor:
        return self.ops.kv_cache(self.spec.layers_a_table, pages, self.layers[0].attention)

    def move(self, cache: Tensor, moves: list[tuple[int, int]]) -> None:
        self.ops.move(cache, self.layers[0].attention, moves)

    def logits(self, states: Tensor) -> Tensor:
        return self.ops.linear(states, self.head)

    def capture(self, forward: Forward) -> Forward:
        return self.ops.capture(forward)

    def forward(self, batch: Batch, cache: Tensor, taps: tuple[int, ...] = ()) -> list[Tensor]:
        ops, tapped = self.ops, {}
        ops.begin(batch)
        hidden = ops.lookup(self.embedding, batch.tokens)
        if self.positions:
            hidden = ops.lookup(self.positions, batch.positions, residual=hidden)
        hidden = self.layers[0].shard.add_up(ops, hidden)  # the other ranks' table is all zeros
        for index, layer in enumerate(self.layers):
            if index in taps:
                tapped[index] = ops.select(hidden, batch.output_rows)
            is_last = layer is self.layers[-1]
            table, place = self.spec.cache_places[index]
            own = batch.for_table(table)
            hidden = self.run_layer(layer, ops, hidden, hidden, cache[place], own, is_last)
        return [ops.norm(hidden, self.final_norm), *(tapped[index] for index in taps)]
