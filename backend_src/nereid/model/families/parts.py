"""Reads the parts of a config that several families have."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from transformers import PretrainedConfig

from nereid.errors import StartupError
from nereid.model.families.configs import ORIGINAL_LENGTH, scaled_rope
from nereid.model.layers.attention import AttentionSpec
from nereid.model.layers.base import SublayerSpec
from nereid.model.layers.block import BlockSpec, LayerSpec
from nereid.model.layers.mlp import MlpSpec
from nereid.model.layers.rope import Rope
from nereid.model.spec import DecoderSpec, NormSpec, TensorNames
from nereid.ops.interface import Activation

Family = Callable[[PretrainedConfig], DecoderSpec]
Kind = TypeVar("Kind", bound=SublayerSpec)

# A text model may be saved alone, or inside a wrapper that also reads images or sound.
NAMES = TensorNames(
    foreign=r"(mtp|visual|(vision|audio)_tower|multi_modal_projector|embed_(vision|audio)"
    r"|vision_model|connector)\.",
    renames=((r"^(language|text)_model\.(model\.)?", ""),),
)
QUERY_KEY_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
OLD_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}
# Some configs give a huge number for no limit, and the rope has a table of every position.
LONGEST_CONTEXT = 1 << 22
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def require(config: PretrainedConfig, **honoured: object) -> None:
    """Refuses a config in which any of these keys has another value than the one given."""
    for name, value in honoured.items():
        given = getattr(config, name, None)
        if (tuple(given) if isinstance(given, list) else given) not in (None, value):
            raise StartupError(f"{name} = {given!r} in its config is not supported")


def require_multiple(config: PretrainedConfig, name: str, divisor: str) -> None:
    if getattr(config, name) % getattr(config, divisor):
        raise StartupError(f"{divisor} in its config does not divide {name}")


def positive(config: PretrainedConfig, name: str) -> Any:
    """Gives a key's value, which must be positive or None, as the ops would read 0 as None."""
    if (given := getattr(config, name)) is not None and given <= 0:
        raise StartupError(f"{name} = {given!r} in its config is not supported")
    return given


def decoder(
    config: PretrainedConfig, layers: Sequence[LayerSpec], norm: NormSpec | None = None
) -> DecoderSpec:
    ropes = [getattr(layer.blocks[0].sublayer, "rope", None) for layer in layers]
    lengths = [rope.length for rope in ropes if rope]
    return DecoderSpec(
        layers=tuple(layers),
        vocab_size=config.vocab_size,
        context_length=min(lengths, default=config.max_position_embeddings),
        hidden_size=config.hidden_size,
        norm=norm or NormSpec(config.rms_norm_eps),
        tied_head=getattr(config, "tie_word_embeddings", False),  # see `text_model`
        names=NAMES,
    )


def text_model(family: Family) -> Family:
    """Makes the family of a multimodal wrapper from that of its text model."""

    def wrapped(config: PretrainedConfig) -> DecoderSpec:
        spec = family(config.text_config)
        return replace(spec, tied_head=spec.tied_head or config.tie_word_embeddings)

    return wrapped


def layer(mixer: SublayerSpec, feed_forward: SublayerSpec) -> LayerSpec:
    return LayerSpec(
        (BlockSpec("input_layernorm", mixer), BlockSpec("post_attention_layernorm", feed_forward))
    )


def by_layer_type(config: PretrainedConfig, **kinds: Kind) -> list[Kind]:
    """For each layer, the sublayer that its entry in `layer_types` names."""
    names = [OLD_LAYER_TYPES.get(name, name) for name in config.layer_types]
    for name in set(names) - kinds.keys():
        raise StartupError(f"{name!r} in its config's layer_types is not supported")
    return [kinds[name] for name in names]


def attention(
    config: PretrainedConfig,
    has_rope: bool = True,
    partial_rope: bool = False,
    layer_type: str | None = None,
) -> AttentionSpec:
    """Grouped-query attention. `layer_type` picks the rope, where the config has several."""
    require_multiple(config, "num_attention_heads", "num_key_value_heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    bias = getattr(config, "attention_bias", False)
    return AttentionSpec(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=rope(config, head_dim, layer_type, partial_rope) if has_rope else None,
        qkv_bias=bias,
        out_bias=bias,
    )


def sliding(config: PretrainedConfig, attention: AttentionSpec) -> AttentionSpec:
    window = positive(config, "sliding_window")
    return replace(attention, window=window and min(window, LONGEST_CONTEXT))


def some_sliding(config: PretrainedConfig, attention: AttentionSpec) -> list[AttentionSpec]:
    local = sliding(config, attention) if "sliding_attention" in config.layer_types else attention
    return by_layer_type(config, sliding_attention=local, full_attention=attention)


def mlp(config: PretrainedConfig) -> MlpSpec:
    bias = getattr(config, "mlp_bias", False)
    return MlpSpec(config.intermediate_size, activation(config.hidden_act), bias=bias)


def activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise StartupError(f"activation {name!r} is not one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def rope(
    config: PretrainedConfig, head_dim: int, layer_type: str | None = None, partial: bool = False
) -> Rope:
    """The config's rope. `partial` says that the family can turn only the start of a head.

    Past their original length, `dynamic` and `longrope` change the rotation of tokens that are
    already cached, so the context ends there.
    """
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, share = parameters["rope_type"], parameters.get("partial_rotary_factor", 1)
    length = config.max_position_embeddings
    if share != 1 and not partial and kind != "proportional":
        raise StartupError("a partial_rotary_factor other than 1 is not supported")
    if kind == "default":
        turned = int(head_dim * share)
        exponents = torch.arange(0, turned, 2, dtype=torch.float32) / turned
        return Rope(1 / parameters["rope_theta"] ** exponents, 1, length)
    if kind not in ("linear", "llama3", "yarn", "dynamic", "longrope", "proportional"):
        raise StartupError(f"rope type {kind!r} is not supported")
    if kind == "longrope":
        length = parameters[ORIGINAL_LENGTH]
    elif kind == "yarn" and parameters.get("factor"):
        # Qwen's instructions add the scaling and leave max_position_embeddings as it was.
        scaled = parameters["factor"] * parameters[ORIGINAL_LENGTH]
        length = max(length, int(scaled))
    return Rope(*scaled_rope(config, layer_type), length)
