"""Llama, and the families that differ little from it: Mistral's and Qwen's."""

from dataclasses import replace

from transformers import PretrainedConfig

from nereid.errors import StartupError
from nereid.model.families import parts
from nereid.model.spec import DecoderSpec, LayerSpec, MixtureSpec, Names
from nereid.ops.interface import Routing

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
QUERY_KEY_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
QWEN3_NAMES = replace(LLAMA_NAMES, query_key_norms=QUERY_KEY_NORMS)
MIXTRAL_NAMES = replace(LLAMA_NAMES, mixture="block_sparse_moe", expert=("w1", "w3", "w2"))


def llama(config: PretrainedConfig) -> DecoderSpec:
    return like_llama(config, config.hidden_act)


def like_llama(
    config: PretrainedConfig, activation: str, layer_type: str | None = None
) -> DecoderSpec:
    """`layer_type` picks the rope, where the config has several."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if config.num_attention_heads % config.num_key_value_heads:
        raise StartupError("num_key_value_heads in its config does not divide num_attention_heads")
    attention_bias = getattr(config, "attention_bias", False)
    rope, context_length = parts.rope(config, head_dim, layer_type)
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
        activation=parts.activation(activation),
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
    # transformers opens one with layer_types as Ministral.
    return _some_sliding(config) if getattr(config, "layer_types", None) else _all_sliding(config)


def mixtral(config: PretrainedConfig) -> DecoderSpec:
    routing = Routing(config.num_experts_per_tok)
    mixture = MixtureSpec(config.num_local_experts, config.intermediate_size, routing)
    spec = replace(_all_sliding(config), names=MIXTRAL_NAMES)
    return parts.with_experts(spec, mixture, range(config.num_hidden_layers))


def qwen2(config: PretrainedConfig) -> DecoderSpec:
    return replace(_some_sliding(config), qkv_bias=True, attention_out_bias=False)


def qwen3(config: PretrainedConfig) -> DecoderSpec:
    return replace(_some_sliding(config), names=QWEN3_NAMES)


def qwen3_moe(config: PretrainedConfig) -> DecoderSpec:
    routing = Routing(config.num_experts_per_tok, normalized=config.norm_topk_prob)
    mixture = MixtureSpec(config.num_experts, config.moe_intermediate_size, routing)
    step = config.decoder_sparse_step
    sparse = set(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers)
    spec = replace(_all_sliding(config), names=QWEN3_NAMES)
    return parts.with_experts(spec, mixture, sparse if mixture.count else ())


def _all_sliding(config: PretrainedConfig) -> DecoderSpec:
    return parts.with_windows(llama(config), config, [True] * config.num_hidden_layers)


def _some_sliding(config: PretrainedConfig) -> DecoderSpec:
    return parts.with_windows(llama(config), config, parts.sliding_layers(config))
