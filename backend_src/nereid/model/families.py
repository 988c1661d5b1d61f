"""The model families, each a function from transformers' config to a DecoderSpec."""

from collections.abc import Callable
from dataclasses import replace

import torch
from transformers import PretrainedConfig

from nereid.errors import StartupError
from nereid.model.compat import scaled_rope
from nereid.model.spec import DecoderSpec, LayerSpec, Names, Rope
from nereid.ops.interface import Activation

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

LLAMA_NAMES = Names(
    prefix="model.",
    embedding="embed_tokens",
    final_norm="norm",
    layer="layers.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
    ignored=("rotary_emb.inv_freq",),
)

GPT2_NAMES = Names(
    prefix="transformer.",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    transposed=True,
    ignored=(".attn.bias", ".attn.masked_bias"),
)


def llama(config: PretrainedConfig) -> DecoderSpec:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention_bias = getattr(config, "attention_bias", False)
    rope, context_length = _rope(config, head_dim)
    return DecoderSpec(
        names=LLAMA_NAMES,
        layers=(LayerSpec(head_dim**-0.5),) * config.num_hidden_layers,
        vocab_size=config.vocab_size,
        context_length=context_length,
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        mlp_size=config.intermediate_size,
        activation=_activation(config.hidden_act),
        gated_mlp=True,
        norm_eps=config.rms_norm_eps,
        centered_norm=False,
        rope=rope,
        tied_head=config.tie_word_embeddings,
        qkv_bias=attention_bias,
        attention_out_bias=attention_bias,
        mlp_bias=getattr(config, "mlp_bias", False),
    )


def mistral(config: PretrainedConfig) -> DecoderSpec:
    return _with_windows(llama(config), config, [True] * config.num_hidden_layers)


def qwen2(config: PretrainedConfig) -> DecoderSpec:
    return replace(_qwen(config), qkv_bias=True, attention_out_bias=False)


def qwen3(config: PretrainedConfig) -> DecoderSpec:
    names = replace(LLAMA_NAMES, query_key_norms=("self_attn.q_norm", "self_attn.k_norm"))
    return replace(_qwen(config), names=names)


def gpt2(config: PretrainedConfig) -> DecoderSpec:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    return DecoderSpec(
        names=GPT2_NAMES,
        layers=tuple(
            LayerSpec(scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale)
            for index in range(config.n_layer)
        ),
        vocab_size=config.vocab_size,
        context_length=config.n_positions,
        learned_positions=config.n_positions,
        hidden_size=config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        mlp_size=config.n_inner or 4 * config.n_embd,
        activation=_activation(config.activation_function),
        gated_mlp=False,
        norm_eps=config.layer_norm_epsilon,
        centered_norm=True,
        rope=None,
        tied_head=config.tie_word_embeddings,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


FAMILIES: dict[str, Callable[[PretrainedConfig], DecoderSpec]] = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "gpt2": gpt2,
}


def _qwen(config: PretrainedConfig) -> DecoderSpec:
    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    return _with_windows(llama(config), config, sliding)


def _with_windows(spec: DecoderSpec, config: PretrainedConfig, sliding: list[bool]) -> DecoderSpec:
    layers = (
        replace(layer, window=config.sliding_window) if slides else layer
        for layer, slides in zip(spec.layers, sliding, strict=True)
    )
    return replace(spec, layers=tuple(layers))


def _activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise StartupError(f"activation {name!r} is not one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _rope(config: PretrainedConfig, head_dim: int) -> tuple[Rope, int]:
    """The rotation, and the context length within which it holds.

    Past their original length, `dynamic` and `longrope` change the rotation of tokens that are
    already cached, so the context ends there.
    """
    parameters = config.rope_parameters
    kind = parameters["rope_type"]
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise StartupError("a partial_rotary_factor other than 1 is not supported")
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return Rope(1 / parameters["rope_theta"] ** exponents, 1), config.max_position_embeddings
    if kind not in ("linear", "llama3", "yarn", "dynamic", "longrope"):
        raise StartupError(f"rope type {kind!r} is not supported")
    length = config.max_position_embeddings
    if kind == "longrope":
        length = parameters["original_max_position_embeddings"]
    elif kind == "yarn" and parameters.get("factor"):
        # Qwen's instructions add the scaling and leave max_position_embeddings as it was.
        scaled = parameters["factor"] * parameters["original_max_position_embeddings"]
        length = max(length, int(scaled))
    return Rope(*scaled_rope(config)), length
