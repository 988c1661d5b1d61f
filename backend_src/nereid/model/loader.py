"""Builds the decoder from a checkpoint's weights, one matrix at a time."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from nereid.model.decoder import Decoder, Latent, Layer, Mixture
from nereid.model.modules import Cut, Modules
from nereid.model.shard import WHOLE, Shard, scaled
from nereid.model.spec import DecoderSpec, LatentSpec, LayerSpec, MixtureSpec, Rope
from nereid.model.weights.plan import Placer
from nereid.model.weights.source import Source, Weights
from nereid.ops.interface import Attention, Experts, Matrix


def build_decoder(spec: DecoderSpec, weights: Weights, placer: Placer, shard: Shard) -> Decoder:
    return Loader(spec, weights, placer, shard).decoder()


class Loader(Modules):
    def __init__(
        self, spec: DecoderSpec, weights: Weights, placer: Placer, shard: Shard = WHOLE
    ) -> None:
        super().__init__(spec, weights, placer, shard)
        self.heads, self.kv_heads = shard.heads(spec)
        self.rotary, self.local_rotary = (
            placer.constant(name, partial(_table, rope, spec.context_length)) if rope else None
            for name, rope in [("rotary", spec.rope), ("local_rotary", spec.local_rope)]
        )
        self.slopes = None
        if spec.slopes:
            own = spec.slopes[self.heads.start : self.heads.stop]
            self.slopes = placer.constant("slopes", partial(torch.tensor, own), exact=True)

    def decoder(self) -> Decoder:
        spec, names = self.spec, self.names
        embedding, head = self.embedding_and_head()
        positions = first_norm = None
        if names.positions:
            table = self.table(names.positions, spec.learned_positions)
            positions = None if self.shard.rank else self.placer.matrix((names.positions,), [table])
        if names.embedding_norm:
            first_norm = self.norm(names.embedding_norm, spec.hidden_size)
        progress = tqdm(spec.layers, "Loading layers", delay=2, leave=False)
        layers = [self.layer(names.layer.format(i), layer) for i, layer in enumerate(progress)]
        final_norm, ops = self.norm(names.final_norm, spec.hidden_size), self.placer.ops
        self.weights.check_all_taken()
        return Decoder(spec, ops, embedding, positions, layers, final_norm, head, first_norm)

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        table, is_tied = self.table(self.names.embedding, self.spec.vocab_size), self.spec.tied_head
        embedding = self.placer.matrix((self.names.embedding,), [table])
        is_absent = is_tied and "lm_head.weight" not in self.weights
        head = None if is_absent else self.table("lm_head", self.spec.vocab_size)
        if is_tied and self.placer.can_share("lm_head", head, table):
            return embedding, embedding
        return embedding, self.placer.matrix(("lm_head",), [head or table])

    def layer(self, at: str, layer: LayerSpec, normed: bool = True, inputs: int = 0) -> Layer:
        spec, names, hidden = self.spec, self.names, self.spec.hidden_size
        if spec.latent:
            qkv, latent = self._latent(at, spec.latent)
        else:
            qkv, latent = self._qkv(at, inputs or hidden), None
        values = self._by_heads(spec.latent.value_dim if spec.latent else spec.head_dim)
        attention_out = self.linear(
            at, (names.attention_out,), [hidden], values, spec.attention_out_bias
        )
        mixture = mlp_in = mlp_out = None
        if spec.mixture and layer.is_sparse:
            mixture = self._mixture(at, spec.mixture)
            if size := spec.mixture.shared_size:
                shared = f"{at}{names.mixture}.shared_experts."
                mlp_in, mlp_out = self._mlp(shared, names.expert[:2], names.expert[2], size)
        else:
            mlp_in, mlp_out = self._mlp(at, names.mlp_in, names.mlp_out, spec.mlp_size)
        after = [self.norm(at + name, hidden) for name in names.post_norms or ()]
        return Layer(
            attention_norm=self.norm(at + names.attention_norm, hidden) if normed else None,
            qkv=qkv,
            latent=latent,
            attention=self._attention(at, layer),
            attention_out=attention_out,
            after_attention=after[0] if after else None,
            mlp_norm=self.norm(at + names.mlp_norm, hidden),
            mlp_in=mlp_in,
            activation=spec.activation,
            gated=spec.gated_mlp,
            mlp_out=mlp_out,
            mixture=mixture,
            after_mlp=after[1] if after else None,
            shard=self.shard,
        )

    def _attention(self, at: str, layer: LayerSpec) -> Attention:
        spec, names = self.spec, self.names
        query_norm = key_norm = None
        if names.query_key_norms:
            query_norm, key_norm = (self.norm(at + n, spec.head_dim) for n in names.query_key_norms)
        if spec.latent and names.latent:
            key_norm = self.norm(at + names.latent.norm, spec.latent.size, spec.latent.norm_eps)
        return Attention(
            heads=len(self.heads),
            kv_heads=len(self.kv_heads),
            head_dim=spec.head_dim,
            scale=layer.scale,
            window=layer.window,
            rotary=self.local_rotary if layer.is_local else self.rotary,
            query_norm=query_norm,
            key_norm=key_norm,
            softcap=spec.attention_softcap,
            slopes=self.slopes,
            latent=spec.latent.size if spec.latent else None,
        )

    def _by_heads(self, width: int) -> Cut:
        return Cut(self.spec.heads * width, [scaled(self.heads, width)])

    def _qkv(self, at: str, inputs: int) -> Matrix:
        spec, dim = self.spec, self.spec.head_dim
        keys = Cut(spec.kv_heads * dim, [scaled(self.kv_heads, dim)])
        outputs = [self._by_heads(dim), keys, keys]
        if self.names.qkv_by_head:
            starts = [(3 * head + kind) * dim for kind in range(3) for head in self.heads]
            outputs = [Cut(3 * spec.heads * dim, [range(start, start + dim) for start in starts])]
        return self.linear(at, self.names.qkv, outputs, inputs, spec.qkv_bias)

    def _latent(self, at: str, latent: LatentSpec) -> tuple[Matrix, Latent]:
        """The queries' matrix, and the rest."""
        names, hidden, biased = self.names.latent, self.spec.hidden_size, self.spec.qkv_bias
        assert names

        def order(heads: int, plain: int) -> list[int] | None:
            """Parts each head's rotated pairs into halves. Scores stay the same."""
            width = plain + latent.rope_dim
            one = [*range(plain), *range(plain, width, 2), *range(plain + 1, width, 2)]
            every = [head * width + row for head in range(heads) for row in one]
            return every if latent.paired_rope else None

        module, inputs, query_down = self.names.qkv, hidden, None
        if size := latent.query_size:
            matrix = self.linear(at, (names.query_down,), [size], hidden, biased)
            query_down = matrix, self.norm(at + names.query_norm, size, latent.norm_eps)
            module, inputs = (names.query_up,), size
        rows = self._by_heads(latent.key_dim + latent.rope_dim)
        queries = self.linear(
            at, module, [rows], inputs, False, order(len(self.heads), latent.key_dim)
        )
        down = self.linear(
            at, (names.down,), [self.spec.head_dim], hidden, biased, order(1, latent.size)
        )

        up, width = at + names.up, latent.key_dim + latent.value_dim
        stored = self.weights.claim(f"{up}.weight", self.spec.heads * width, latent.size)
        heads = [range(head * width, (head + 1) * width) for head in self.heads]
        keys = [Source.of(stored, None, own[: latent.key_dim], transposed=True) for own in heads]
        values = [Source.of(stored, own[latent.key_dim :]) for own in heads]
        into = self.placer.matrix((f"{up}.keys", up), keys)
        out_of = self.placer.matrix((f"{up}.values", up), values)
        return queries, Latent(query_down, down, into, out_of)

    def _mlp(
        self, at: str, first: tuple[str, ...], second: str, size: int
    ) -> tuple[Matrix, Matrix]:
        spec, inner = self.spec, self.columns(size)
        outputs = [inner, inner] if spec.gated_mlp else [inner]
        return (
            self.linear(at, first, outputs, spec.hidden_size, spec.mlp_bias),
            self.linear(at, (second,), [spec.hidden_size], inner, spec.mlp_bias),
        )

    def _mixture(self, at: str, mixture: MixtureSpec) -> Mixture:
        # transformers' fused layout has one name for every family.
        key = f"{at}{self.names.mixture}."
        at += "mlp." if f"{at}mlp.gate.weight" in self.weights else f"{self.names.mixture}."
        count, hidden, inner = mixture.count, self.spec.hidden_size, self.columns(mixture.size)
        source, routing = self.stacked((f"{at}gate",), [count], hidden)[0], mixture.routing
        router = self.placer.matrix((f"{at}gate",), [source], key=f"{key}gate")
        if mixture.biased:
            name = f"{at}gate.e_score_correction_bias"
            bias = self.placer.constant(name, self.weights.claim(name, count).read, exact=True)
            routing = replace(routing, bias=bias)
        at, modules = f"{at}experts.", self.names.expert
        first = self.experts(
            at, modules[:2], "gate_up_proj", count, [inner, inner], hidden, key + "in"
        )
        second = self.experts(at, modules[2:], "down_proj", count, [hidden], inner, key + "out")
        return Mixture(router, Experts(routing, first, self.spec.activation, second))


def _table(rope: Rope, length: int) -> Tensor:
    angles = torch.outer(torch.arange(length).float(), rope.frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.amplitude
