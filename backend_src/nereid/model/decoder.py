"""The decoder of every built-in family, and how it is built from a checkpoint's tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nereid.model.cache import Cache
from nereid.model.layers.base import LayerContext
from nereid.model.layers.block import Layer
from nereid.model.layers.image_inputs import ImageInputs
from nereid.model.layers.layer_inputs import LayerInputs
from nereid.model.module_loader import ModuleLoader, keep_decoder_tensors
from nereid.model.mtp import MtpLayer
from nereid.model.network import Network
from nereid.model.shard import Shard
from nereid.model.spec import DecoderSpec
from nereid.model.weights.plan import Placer
from nereid.model.weights.stored import Weights
from nereid.ops.interface import Batch, Forward, Matrix, Norm, Ops
from nereid.ops.lora import LoraOps
from nereid.progress import Progress


@dataclass(frozen=True)
class Decoder(Network):
    spec: DecoderSpec
    ops: Ops
    shard: Shard
    embedding: Matrix
    positions: Matrix | None
    embedding_norm: Norm | None
    layer_inputs: LayerInputs | None
    layers: list[Layer]
    final_norm: Norm
    logit_scale: Tensor | None
    head: Matrix
    mtp: MtpLayer | None  # for the drafter; no part of `forward`
    images: ImageInputs | None = None
    run_layer: Callable[..., Tensor] = Layer.forward  # compiled once for each kind of layer

    def make_cache(self, pages: int, states: int = 0) -> Cache:
        owners = [layer.cache_owners for layer in self.layers]
        return Cache(self.ops, self.spec.cache, owners, pages, states)

    def logits(self, states: Tensor) -> Tensor:
        if self.logit_scale is not None:
            states = self.ops.scale(states, self.logit_scale)
        logits, cap = self.ops.linear(states, self.head), self.spec.logit_softcap
        return (logits.float() / cap).tanh_().mul_(cap) if cap else logits

    def capture(self, forward: Forward) -> Forward:
        return self.ops.capture(forward)

    def forward(self, batch: Batch, cache: Cache, taps: tuple[int, ...] = ()) -> list[Tensor]:
        ops, inputs, tapped = self.ops, self.layer_inputs, {}
        if batch.lora_slots is not None:
            ops = LoraOps(ops, batch.lora_slots)
        ops.begin(batch)
        hidden = self._embed(batch)
        all_inputs = inputs.of_all_layers(ops, batch.tokens, hidden) if inputs else hidden
        for index, layer in enumerate(self.layers):
            if self.images and 0 < index < len(self.images.features):
                # Only rank 0 has the features, and their sum reaches every rank.
                own = None if self.shard.rank else hidden
                hidden = self.shard.add_up(ops, self.images.add(ops, index, own, batch))
            if index in taps:
                tapped[index] = ops.select(hidden, batch.output_rows)
            context = LayerContext(
                batch.for_table(self.spec.cache.table_of(index)),
                cache.layers[index],
                inputs.of_layer(ops, all_inputs, index) if inputs else None,
            )
            hidden = self.run_layer(layer, ops, hidden, hidden, context, layer is self.layers[-1])
        return [ops.norm(hidden, self.final_norm), *(tapped[index] for index in taps)]

    def _embed(self, batch: Batch) -> Tensor:
        ops = self.ops
        hidden = ops.lookup(self.embedding, batch.tokens, scale=self.spec.embedding_scale)
        if self.images:
            hidden = self.images.replace_embeddings(ops, hidden, batch)
        if self.positions:
            hidden = ops.lookup(self.positions, batch.positions, residual=hidden)
        hidden = self.shard.add_up(ops, hidden)  # the other ranks' table is all zeros
        return ops.norm(hidden, self.embedding_norm) if self.embedding_norm else hidden


def build_decoder(spec: DecoderSpec, weights: Weights, placer: Placer, shard: Shard) -> Decoder:
    keep_decoder_tensors(weights, spec)
    loader, names, hidden = ModuleLoader(spec, weights, placer, shard), spec.names, spec.hidden_size
    embedding, head = _embedding_and_head(loader)
    positions = logit_scale = None
    if names.positions:
        table = loader.table(names.positions, spec.learned_positions)
        positions = None if shard.rank else placer.matrix((names.positions,), [table])
    if spec.logit_scale != 1:
        logit_scale = loader.constant("logit_scale", partial(torch.tensor, [spec.logit_scale]))
    size = spec.layer_input_size
    progress = Progress(spec.layers, "Loading layers")
    decoder = Decoder(
        spec=spec,
        ops=placer.ops,
        shard=shard,
        embedding=embedding,
        positions=positions,
        embedding_norm=loader.norm(names.embedding_norm, hidden) if names.embedding_norm else None,
        layer_inputs=LayerInputs.load(loader, size) if size else None,
        layers=[layer.build(loader, names.layer.format(i)) for i, layer in enumerate(progress)],
        final_norm=loader.norm(names.final_norm, hidden),
        logit_scale=logit_scale,
        head=head,
        mtp=load_mtp(loader),
        images=ImageInputs.load(loader),
    )
    weights.check_all_taken()
    return decoder


def load_mtp(loader: ModuleLoader) -> MtpLayer | None:
    """Gives the MTP layer, if the checkpoint has one. Only rank 0 holds it, and whole."""
    spec = loader.spec.mtp
    if not spec or f"{spec.at}{spec.projection}.weight" not in loader:
        return None
    layer = None if loader.shard.rank else MtpLayer.load(loader.unsharded(), spec)
    # What is left are copies of the embedding and the head, or layers for still later tokens.
    loader.drop("", spec.at.removesuffix("."))
    return layer


def _embedding_and_head(loader: ModuleLoader) -> tuple[Matrix, Matrix]:
    spec, placer = loader.spec, loader.placer
    table = loader.table(spec.names.embedding, spec.vocab_size)
    embedding = placer.matrix((spec.names.embedding,), [table])
    is_absent = spec.tied_head and "lm_head.weight" not in loader
    head = None if is_absent else loader.table("lm_head", spec.vocab_size)
    if spec.tied_head and placer.can_share("lm_head", head, table):
        return embedding, embedding
    return embedding, placer.matrix(("lm_head",), [head or table])
