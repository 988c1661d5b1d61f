"""The decoder: packed tokens in, hidden states out. `head` turns a state into logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from nereid.model.network import Network
from nereid.model.shard import WHOLE, Shard
from nereid.model.spec import DecoderSpec
from nereid.ops.interface import Activation, Attention, Batch, Experts, Forward, Matrix, Norm, Ops


@dataclass(frozen=True)
class Latent:
    """Queries are taken into the latent's space and results out of it, so no key is ever made."""

    query_down: tuple[Matrix, Norm] | None
    down: Matrix
    into: Matrix
    out_of: Matrix


@dataclass(frozen=True)
class Mixture:
    router: Matrix
    experts: Experts


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm | None
    qkv: Matrix  # only the queries, with a latent
    attention: Attention
    attention_out: Matrix
    mlp_norm: Norm
    mlp_in: Matrix | None  # beside a mixture, the shared experts
    activation: Activation
    gated: bool
    mlp_out: Matrix | None
    shard: Shard = WHOLE
    latent: Latent | None = None
    mixture: Mixture | None = None
    after_attention: Norm | None = None
    after_mlp: Norm | None = None

    def forward(
        self, ops: Ops, x: Tensor, residual: Tensor, cache: Tensor, batch: Batch, is_last: bool
    ) -> Tensor:
        if self.attention_norm:
            x = ops.norm(x, self.attention_norm)
        x = self._attend(ops, x, cache, batch)
        if is_last:
            # Every key and value is cached by now, so the other rows have no further use.
            x, residual = ops.select(x, batch.output_rows), ops.select(residual, batch.output_rows)
        if self.latent:
            x = ops.per_head(x, self.latent.out_of)
        project = partial(ops.linear, x, self.attention_out)
        hidden = self.shard.add_to(ops, residual, project, self.after_attention)
        mlp = partial(self._mlp, ops, ops.norm(hidden, self.mlp_norm))
        return self.shard.add_to(ops, hidden, mlp, self.after_mlp)

    def _attend(self, ops: Ops, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        if not self.latent:
            return ops.attend(ops.linear(x, self.qkv), self.attention, cache, batch)
        latents = ops.linear(x, self.latent.down)
        if self.latent.query_down:
            matrix, norm = self.latent.query_down
            x = ops.norm(ops.linear(x, matrix), norm)
        queries = ops.per_head(ops.linear(x, self.qkv), self.latent.into)
        return ops.attend(queries, self.attention, cache, batch, latents)

    def _mlp(self, ops: Ops, x: Tensor, total: Tensor | None) -> Tensor:
        if self.mlp_in and self.mlp_out:
            inner = ops.activate(ops.linear(x, self.mlp_in), self.activation, self.gated)
            total = ops.linear(inner, self.mlp_out, total)
        if self.mixture:
            total = ops.experts(x, ops.linear(x, self.mixture.router), self.mixture.experts, total)
        assert total is not None
        return total


@dataclass(frozen=True)
class Decoder(Network):
    spec: DecoderSpec
    ops: Ops
    embedding: Matrix
    positions: Matrix | None
    layers: list[Layer]
    final_norm: Norm
    head: Matrix
    embedding_norm: Norm | None = None
    run_layer: Callable[..., Tensor] = Layer.forward  # compiled once, for all layers

    def kv_cache(self, pages: int) -> Tensor:
        return self.ops.kv_cache(self.spec.layers_a_table, pages, self.layers[0].attention)

    def move(self, cache: Tensor, moves: list[tuple[int, int]]) -> None:
        self.ops.move(cache, self.layers[0].attention, moves)

    def logits(self, states: Tensor) -> Tensor:
        logits, cap = self.ops.linear(states, self.head), self.spec.logit_softcap
        return (logits.float() / cap).tanh_().mul_(cap) if cap else logits

    def capture(self, forward: Forward) -> Forward:
        return self.ops.capture(forward)

    def forward(self, batch: Batch, cache: Tensor, taps: tuple[int, ...] = ()) -> list[Tensor]:
        ops, tapped = self.ops, {}
        ops.begin(batch)
        hidden = ops.lookup(self.embedding, batch.tokens, scale=self.spec.embedding_scale)
        if self.positions:
            hidden = ops.lookup(self.positions, batch.positions, residual=hidden)
        hidden = self.layers[0].shard.add_up(ops, hidden)  # the other ranks' table is all zeros
        if self.embedding_norm:
            hidden = ops.norm(hidden, self.embedding_norm)
        for index, layer in enumerate(self.layers):
            if index in taps:
                tapped[index] = ops.select(hidden, batch.output_rows)
            is_last = layer is self.layers[-1]
            table, place = self.spec.cache_places[index]
            own = batch.for_table(table)
            hidden = self.run_layer(layer, ops, hidden, hidden, cache[place], own, is_last)
        return [ops.norm(hidden, self.final_norm), *(tapped[index] for index in taps)]
