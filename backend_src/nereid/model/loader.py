"""Builds the decoder from a checkpoint's weights, one matrix at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from nereid.model.decoder import Decoder, Layer
from nereid.model.placer import Placer
from nereid.model.shard import WHOLE, Shard, scaled
from nereid.model.sources import Source
from nereid.model.spec import DecoderSpec, LayerSpec, Rope
from nereid.model.weights import Weights
from nereid.ops.interface import Attention, Matrix, Norm, Ops


class Cut(NamedTuple):
    """An axis of a weight, and the part of it that this rank keeps."""

    size: int
    kept: range

    @classmethod
    def of(cls, axis: "int | Cut") -> "Cut":
        return axis if isinstance(axis, Cut) else cls(axis, range(axis))

    def shifted(self, offset: int) -> range:
        return range(offset + self.kept.start, offset + self.kept.stop)


def load_decoder(spec: DecoderSpec, weights: Weights, ops: Ops, shard: Shard = WHOLE) -> Decoder:
    return build_decoder(spec, weights, Placer(ops), shard)


def build_decoder(spec: DecoderSpec, weights: Weights, placer: Placer, shard: Shard) -> Decoder:
    return Loader(spec, weights, placer, shard).decoder()


class Loader:
    def __init__(
        self, spec: DecoderSpec, weights: Weights, placer: Placer, shard: Shard = WHOLE
    ) -> None:
        self.shard = shard
        self.spec, self.names, self.weights, self.placer = spec, spec.names, weights, placer
        self.rotary = None
        if spec.rope:
            self.rotary = placer.constant("rotary", partial(_table, spec.rope, spec.context_length))

    def decoder(self) -> Decoder:
        spec, names = self.spec, self.names
        embedding, head = self.embedding_and_head()
        positions = None
        if names.positions:
            table = self.table(names.positions, spec.learned_positions)
            positions = None if self.shard.rank else self.placer.matrix((names.positions,), [table])
        progress = tqdm(spec.layers, "Loading layers", delay=2, leave=False)
        layers = [self.layer(names.layer.format(i), layer) for i, layer in enumerate(progress)]
        final_norm = self.norm(names.final_norm, spec.hidden_size)
        self.weights.check_all_taken()
        return Decoder(spec, self.placer.ops, embedding, positions, layers, final_norm, head)

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        table = self.table(self.names.embedding, self.spec.vocab_size)
        embedding, is_tied = (
            self.placer.matrix((self.names.embedding,), [table]),
            self.spec.tied_head,
        )
        is_absent = is_tied and "lm_head.weight" not in self.weights
        head = None if is_absent else self.table("lm_head", self.spec.vocab_size)
        if is_tied and self.placer.can_share("lm_head", head, table):
            return embedding, embedding
        return embedding, self.placer.matrix(("lm_head",), [head or table])

    def layer(self, at: str, layer: LayerSpec, normed: bool = True, inputs: int = 0) -> Layer:
        spec, names = self.spec, self.names
        hidden, mlp = spec.hidden_size, Cut(spec.mlp_size, self.shard.columns(spec.mlp_size))
        heads, kv_heads = self.shard.heads(spec)
        queries = Cut(spec.heads * spec.head_dim, scaled(heads, spec.head_dim))
        keys = Cut(spec.kv_heads * spec.head_dim, scaled(kv_heads, spec.head_dim))
        query_norm = key_norm = None
        if names.query_key_norms:
            query_norm, key_norm = (self.norm(at + n, spec.head_dim) for n in names.query_key_norms)
        return Layer(
            attention_norm=self.norm(at + names.attention_norm, hidden) if normed else None,
            qkv=self.linear(at, names.qkv, [queries, keys, keys], inputs or hidden, spec.qkv_bias),
            attention=Attention(
                heads=len(heads),
                kv_heads=len(kv_heads),
                head_dim=spec.head_dim,
                scale=layer.scale,
                window=layer.window,
                rotary=self.rotary,
                query_norm=query_norm,
                key_norm=key_norm,
            ),
            attention_out=self.linear(
                at, (names.attention_out,), [hidden], queries, spec.attention_out_bias
            ),
            mlp_norm=self.norm(at + names.mlp_norm, hidden),
            mlp_in=self.linear(
                at, names.mlp_in, [mlp, mlp] if spec.gated_mlp else [mlp], hidden, spec.mlp_bias
            ),
            activation=spec.activation,
            gated=spec.gated_mlp,
            mlp_out=self.linear(at, (names.mlp_out,), [hidden], mlp, spec.mlp_bias),
            shard=self.shard,
        )

    def table(self, module: str, rows: int) -> Source:
        width = self.spec.hidden_size
        stored = self.weights.claim(f"{module}.weight", rows, width)
        zeros = Source.computed(1, width, partial(torch.zeros, 1, width))
        return zeros if self.shard.rank else Source.of(stored)

    def norm(self, module: str, width: int) -> Norm:
        def part(name: str) -> Tensor:
            name = f"{module}.{name}"
            return self.placer.constant(name, self.weights.claim(name, width).read)

        centered = self.spec.centered_norm
        return Norm(
            part("weight"), part("bias") if centered else None, self.spec.norm_eps, centered
        )

    def linear(
        self,
        at: str,
        modules: tuple[str, ...],
        outputs: Sequence[int | Cut],
        inputs: int | Cut,
        biased: bool,
    ) -> Matrix:
        """Stacks the modules. A single module holds all the outputs already stacked."""
        cuts, columns = list(map(Cut.of, outputs)), Cut.of(inputs)
        transposed = self.names.transposed
        weights: list[Source] = []
        biases: list[Callable[[], Tensor]] = []
        for module, own in zip(
            modules, [[c] for c in cuts] if modules[1:] else [cuts], strict=True
        ):
            *starts, size = accumulate((cut.size for cut in own), initial=0)
            parts = [cut.shifted(start) for cut, start in zip(own, starts, strict=True)]
            shape = (columns.size, size) if transposed else (size, columns.size)
            stored = self.weights.claim(f"{at}{module}.weight", *shape)
            weights += [Source.of(stored, rows, columns.kept, transposed) for rows in parts]
            if biased:
                stored = self.weights.claim(f"{at}{module}.bias", size)
                biases += [partial(stored.read, slice(rows.start, rows.stop)) for rows in parts]
        # The ranks' products over split inputs are summed, so only one may add the bias.
        has_bias = biased and not (isinstance(inputs, Cut) and self.shard.rank)
        bias = (lambda: torch.cat([read() for read in biases])) if has_bias else None
        return self.placer.matrix(tuple(at + m for m in modules), [Source.stack(weights)], bias)


def _table(rope: Rope, length: int) -> Tensor:
    angles = torch.outer(torch.arange(length).float(), rope.frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.amplitude
