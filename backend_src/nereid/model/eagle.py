"""EAGLE's network: decoder layers that read a token's embedding and the feature before it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.decoder import Decoder
from nereid.model.families.eagle import eagle_layers
from nereid.model.layers.attention import AttentionSpec
from nereid.model.layers.base import LayerContext
from nereid.model.layers.block import LayerSpec
from nereid.model.module_loader import ModuleLoader
from nereid.model.spec import DecoderSpec
from nereid.model.weights.fill import DirectFill
from nereid.model.weights.stored import Weights
from nereid.ops.interface import Attention, Batch, Matrix

UNSUPPORTED = ("norm_before_fc", "fc_norm", "norm_output")


def eagle_spec(config: dict[str, Any], target: DecoderSpec) -> DecoderSpec:
    for flag in filter(config.get, UNSUPPORTED):
        raise StartupError(f"{flag} is not supported")
    spec = eagle_layers(config.get("transformer_layer_config", config))
    first, second = spec.layers[0].blocks
    assert isinstance(first.sublayer, AttentionSpec)
    attention = replace(first.sublayer, qkv_bias=config.get("qkv_bias", first.sublayer.qkv_bias))
    normed = replace(first, sublayer=attention)
    # The first layer's input is normed, if at all, before it is joined from two parts.
    layers = [LayerSpec((replace(normed, norm=None), second))]
    layers += [LayerSpec((normed, second))] * (len(spec.layers) - 1)
    return replace(spec, layers=tuple(layers), context_length=target.context_length)


class EagleNetwork:
    """EAGLE 1 and 2 read the model's final state. EAGLE 3 reads the inputs of three layers."""

    def __init__(self, config: dict[str, Any], weights: Weights, target: Decoder) -> None:
        self.spec = spec = eagle_spec(config, target.spec)
        self._ops, loader = target.ops, ModuleLoader(spec, weights, DirectFill(target.ops))
        self._embedding, self._head = target.embedding, target.head
        if "embed_tokens.weight" in weights or spec.hidden_size != target.spec.hidden_size:
            self._embedding = _table(loader, "embed_tokens", spec.vocab_size)
        self.taps: tuple[int, ...] = ()
        self.token_map: NDArray[np.int64] | None = None
        if "draft_vocab_size" in config:
            self._load_eagle3(config, loader, target)
            return
        hidden = spec.hidden_size
        self._fc = loader.linear("", ("fc",), [hidden], 2 * hidden, config.get("bias", True))
        self._layers = [
            layer.build(loader, f"layers.{index}.") for index, layer in enumerate(spec.layers)
        ]

    def kv_cache(self, pages: int) -> Tensor:
        (attention,) = self._layers[0].cache_owners
        assert isinstance(attention, Attention)
        return self._ops.kv_cache(len(self._layers), pages, attention)

    def read(self, model_features: Tensor) -> Tensor:
        """Turns the model's features into the kind that `forward` takes and gives."""
        return self._ops.linear(model_features, self._fc) if self.taps else model_features

    def forward(self, batch: Batch, features: Tensor, cache: Tensor) -> Tensor:
        ops = self._ops
        embedded = ops.lookup(self._embedding, batch.tokens)
        if self.taps:
            normed = ops.norm(features, self._feature_norm)
            x = torch.cat([ops.norm(embedded, self._embedding_norm), normed], dim=1)
            hidden = normed if self._norm_before_residual else features
        else:
            hidden = x = ops.linear(torch.cat([embedded, features], dim=1), self._fc)
        for layer, own_cache in zip(self._layers, cache, strict=True):
            context = LayerContext(batch, (own_cache,))
            x = hidden = layer.forward(ops, x, hidden, context, layer is self._layers[-1])
        return hidden

    def logits(self, features: Tensor) -> Tensor:
        x = self._ops.norm(features, self._final_norm) if self.taps else features
        return self._ops.linear(x, self._head)

    def _load_eagle3(self, config: dict[str, Any], loader: ModuleLoader, target: Decoder) -> None:
        hidden, weights, vocab = self.spec.hidden_size, loader.weights, target.spec.vocab_size
        self.taps = _taps(config, len(target.layers))
        if not all(0 <= tap < len(target.layers) for tap in self.taps):
            raise StartupError(
                f"it reads layers {list(self.taps)}, and the model has {len(target.layers)}"
            )
        inputs = len(self.taps) * target.spec.hidden_size
        self._fc = loader.linear("", ("fc",), [hidden], inputs, biased=False)
        at = "layers.0." if "transformer_layer_config" in config else "midlayer."
        first, second = self.spec.layers[0].blocks
        assert isinstance(first.sublayer, AttentionSpec)
        wide = replace(first, sublayer=replace(first.sublayer, inputs=2 * hidden))
        self._layers = [LayerSpec((wide, second)).build(loader, at)]
        self._embedding_norm = loader.norm(at + "input_layernorm", hidden)
        self._feature_norm = loader.norm(at + "hidden_norm", hidden)
        self._final_norm = loader.norm("norm", hidden)
        self._norm_before_residual = config.get("norm_before_residual", False)
        kept = config["draft_vocab_size"]
        self._head = _table(loader, "lm_head", kept)
        if kept != vocab:
            self.token_map = weights.take_ids("d2t", kept, below=vocab, relative=True)
        for unused in ("d2t", "t2d"):
            if unused in weights:
                weights.take(unused, vocab)


def _table(loader: ModuleLoader, module: str, rows: int) -> Matrix:
    return loader.placer.matrix((module,), [loader.table(module, rows)])


def _taps(config: dict[str, Any], layers: int) -> tuple[int, ...]:
    """Gives the layers whose inputs EAGLE 3 reads. SpecForge counts them by their outputs."""
    key = "eagle_aux_hidden_state_layer_ids"
    outputs = (config.get("eagle_config") or {}).get(key) or ()
    return tuple(config.get(key) or [layer + 1 for layer in outputs] or usual_taps(layers))


def usual_taps(layers: int) -> tuple[int, ...]:
    return 2, layers // 2, layers - 3
