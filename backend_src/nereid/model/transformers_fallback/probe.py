"""Learns what a model asks of attention, by running it on zeros before any weight is read."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from nereid.errors import StartupError
from nereid.model.compat import IS_TRANSFORMERS_4, UPGRADE_ADVICE
from nereid.model.families.configs import ORIGINAL_LENGTH
from nereid.model.layers.attention import AttentionSpec
from nereid.model.layers.block import BlockSpec, LayerSpec
from nereid.model.layers.mlp import MlpSpec
from nereid.model.spec import DecoderSpec, NormSpec, TensorNames
from nereid.model.transformers_fallback.skeleton import (
    OWN_MASK,
    PROBED,
    MaskRule,
    Skeleton,
    register_hooks,
)
from nereid.model.transformers_fallback.weight_proxy import NeedsValues, WeightProxy
from nereid.ops.interface import Attention

TOKENS = 3
# The window is read from the mask, because that is what the eager model obeys.
KNOWN_OPTIONS = {"scaling", "softcap", "sliding_window", "dropout", "is_causal", "position_ids"}
KNOWN_OPTIONS |= {"use_cache", "cache_position", "position_embeddings", "return_dict"}
OLD_BUFFERS = (".rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")


@dataclass(frozen=True)
class ModelProbe:
    """What a run on zeros showed about an architecture."""

    config: Any
    trust_remote_code: bool
    spec: DecoderSpec
    attentions: dict[str, Attention]  # by module, in the order of their calls
    body: str  # the module that gives the final states
    output_type: type  # the class of the body's output
    placed: set[str]  # the kinds of tensor that are only multiplied by, or looked up in


def probe_model(config: Any, trust_remote_code: bool) -> ModelProbe:
    if IS_TRANSFORMERS_4:
        raise StartupError(f"that needs version 5, so {UPGRADE_ADVICE}")
    register_hooks()
    text = config.get_text_config()
    kinds = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        raise StartupError(f"it has layers of type {', '.join(sorted(kinds))}")
    skeleton = Skeleton(config, trust_remote_code)
    if any(isinstance(module, nn.Conv1d) for module in skeleton.model.modules()):
        raise StartupError("it has state-space or convolutional layers")
    placed = {tensor.kind for tensor in skeleton.tensors if len(tensor.shape) in (2, 3)}
    while True:
        try:
            calls, body, output = _run_on_zeros(skeleton, placed)
            break
        except NeedsValues as need:
            placed.remove(
                next(tensor.kind for tensor in skeleton.tensors if need.args[0] in tensor.names)
            )
    modules = {call.module for call in calls}
    if not len(calls) == len(modules) == text.num_hidden_layers:
        raise StartupError(
            f"its {text.num_hidden_layers} layers call the attention interface {len(calls)} times, "
            f"from {len(modules)} modules, and each must call it once"
        )
    length, names = _context_length(text), {v: k for k, v in skeleton.model.named_modules()}
    attentions = {names[call.module]: call.attention(length) for call in calls}
    if len({(each.kv_heads, each.head_dim) for each in attentions.values()}) > 1:
        raise StartupError("its layers' keys and values differ in size")
    spec = _spec(text, list(attentions.values()), length, output.last_hidden_state.shape[-1])
    return ModelProbe(
        config, trust_remote_code, spec, attentions, names[body], type(output), placed
    )


@dataclass(frozen=True)
class AttentionCall:
    """The arguments that one layer gave to transformers' attention interface."""

    module: nn.Module
    queries: Tensor  # [1, heads, tokens, width], as are the next two
    keys: Tensor
    values: Tensor
    mask: Any
    options: dict[str, Any]

    def attention(self, length: int) -> Attention:
        given = {k for k, v in self.options.items() if v is not None and v is not False}
        for name in sorted(given - KNOWN_OPTIONS):
            feature = "attention sinks" if name == "s_aux" else f"the argument {name}"
            raise StartupError(f"its attention needs {feature}")
        if self.keys.shape[2] != TOKENS:
            raise StartupError("its attention has keys that are not the tokens' own")
        scale, width = self.options.get("scaling"), self.queries.shape[-1]
        return Attention(
            heads=self.queries.shape[1],
            kv_heads=self.keys.shape[1],
            head_dim=max(width, self.values.shape[-1]),  # the narrower is padded with zeros
            scale=width**-0.5 if scale is None else float(scale),
            window=self._window(length),
            rotary=None,
            query_norm=None,
            key_norm=None,
            softcap=self.options.get("softcap"),
        )

    def _window(self, length: int) -> int | None:
        if not isinstance(self.mask, MaskRule):
            raise StartupError(OWN_MASK)
        keys = torch.arange(min(length, 1 << 20))
        queries = torch.tensor([0, 1, len(keys) // 3, len(keys) - 2, len(keys) - 1])[:, None]
        first = torch.zeros(1, 1, dtype=torch.long)
        is_seen = self.mask.is_seen(first, first, queries, keys[None]).expand(
            len(queries), len(keys)
        )
        window = int(is_seen[-1].sum())
        if not is_seen.equal((keys <= queries) & (keys > queries - window)):
            raise StartupError("its attention is neither causal nor a sliding window")
        return window if window < len(keys) else None


def _run_on_zeros(
    skeleton: Skeleton, placed: set[str]
) -> tuple[list[AttentionCall], nn.Module, Any]:
    for tensor in skeleton.tensors:
        value: object = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
        if tensor.kind in placed:
            value = WeightProxy(tensor.names[0], tensor.shape, tensor.is_flipped)
        for name in tensor.names:
            skeleton.put(name, value)
    calls: list[AttentionCall] = []
    finished: list[tuple[nn.Module, Any]] = []

    def attend(*arguments: Any) -> Tensor:
        calls.append(call := AttentionCall(*arguments))
        return torch.zeros(1, TOKENS, call.queries.shape[1], call.values.shape[-1])

    with ExitStack() as hooks, skeleton.attending(attend, PROBED), torch.no_grad():
        for module in list(skeleton.model.modules())[1:]:
            if isinstance(module, transformers.PreTrainedModel):
                hook = module.register_forward_hook(lambda own, _, out: finished.append((own, out)))
                hooks.enter_context(hook)
        positions = torch.arange(TOKENS)[None]
        try:
            skeleton.model(input_ids=positions, position_ids=positions, use_cache=False)
        except (NeedsValues, StartupError):
            raise
        except Exception as cause:
            raise StartupError(f"its modules fail with the attention interface: {cause}") from cause
    if not finished or getattr(finished[-1][1], "last_hidden_state", None) is None:
        raise StartupError("none of its modules gives the final hidden states")
    return calls, *finished[-1]


def _context_length(config: Any) -> int:
    """The context ends where a rope would change the rotation of tokens already cached."""
    length = getattr(config, "max_position_embeddings", None)
    if not length or length < TOKENS:
        raise StartupError("its config has no max_position_embeddings")
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in [ropes, *(each for each in ropes.values() if isinstance(each, dict))]:
        if rope.get("rope_type") == "longrope" or "long_mscale" in rope:
            length = min(length, rope[ORIGINAL_LENGTH])
    return int(length)


def _spec(config: Any, attentions: list[Attention], length: int, width: int) -> DecoderSpec:
    """The sizes that the engine needs. The rest would describe a Decoder, and is left blank."""
    mlp_size = getattr(config, "intermediate_size", None)
    mlp = MlpSpec(mlp_size if isinstance(mlp_size, int) else 4 * width, "silu", gated=False)
    mixers = [
        AttentionSpec(a.heads, a.kv_heads, a.head_dim, a.scale, None, a.window) for a in attentions
    ]
    return DecoderSpec(
        layers=tuple(LayerSpec((BlockSpec(None, each), BlockSpec(None, mlp))) for each in mixers),
        vocab_size=config.vocab_size,
        context_length=length,
        hidden_size=width,
        norm=NormSpec(0),
        tied_head=bool(getattr(config, "tie_word_embeddings", False)),
        names=TensorNames(prefix="", ignored=OLD_BUFFERS),
    )
