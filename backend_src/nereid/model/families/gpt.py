"""GPT-2 and Bloom, which have LayerNorm, biases and no rope."""

from dataclasses import replace

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.layers.attention import AttentionSpec
from nereid.model.layers.block import BlockSpec, LayerSpec
from nereid.model.layers.mlp import MlpSpec
from nereid.model.spec import DecoderSpec, NormSpec, TensorNames

GPT2_NAMES = TensorNames(
    prefix="transformer.",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layer="h.{}.",
    transposed=True,
    ignored=(".attn.bias", ".attn.masked_bias"),
)
BLOOM_NAMES = TensorNames(
    prefix="transformer.",
    embedding="word_embeddings",
    embedding_norm="word_embeddings_layernorm",
    final_norm="ln_f",
    layer="h.{}.",
    ignored=(),
)
BLOOM_TRAINED_LENGTH = 2048


def gpt2(config: PretrainedConfig) -> DecoderSpec:
    attention = replace(_attention(config), qkv=("attn.c_attn",), out="attn.c_proj")
    scale = attention.scale if config.scale_attn_weights else 1.0
    size, activation = config.n_inner or 4 * config.n_embd, config.activation_function
    mlp = MlpSpec(size, parts.activation(activation), False, True, modules=("c_fc", "c_proj"))
    layers = []
    for number in range(1, config.n_layer + 1):
        own = scale / number if config.scale_attn_by_inverse_layer_idx else scale
        blocks = BlockSpec("ln_1", replace(attention, scale=own)), BlockSpec("ln_2", mlp)
        layers.append(LayerSpec(blocks))
    spec = _decoder(config, layers, config.n_positions, GPT2_NAMES)
    return replace(spec, learned_positions=config.n_positions)


def bloom(config: PretrainedConfig) -> DecoderSpec:
    parts.require(config, apply_residual_connection_post_layernorm=False)
    if config.pretraining_tp > 1:
        parts.require(config, slow_but_exact=False)  # transformers then leaves out two biases
    attention = replace(
        _attention(config),
        slopes=_alibi_slopes(config.n_head),
        qkv=("self_attention.query_key_value",),
        qkv_by_head=True,
        out="self_attention.dense",
    )
    modules = "dense_h_to_4h", "dense_4h_to_h"
    mlp = MlpSpec(4 * config.hidden_size, "gelu_tanh", gated=False, bias=True, modules=modules)
    length = getattr(config, "seq_length", None) or BLOOM_TRAINED_LENGTH
    return _decoder(config, [parts.layer(attention, mlp)] * config.n_layer, length, BLOOM_NAMES)


def _attention(config: PretrainedConfig) -> AttentionSpec:
    heads, head_dim = config.n_head, config.hidden_size // config.n_head
    return AttentionSpec(heads, heads, head_dim, head_dim**-0.5, qkv_bias=True, out_bias=True)


def _decoder(
    config: PretrainedConfig, layers: list[LayerSpec], context_length: int, names: TensorNames
) -> DecoderSpec:
    return DecoderSpec(
        layers=tuple(layers),
        vocab_size=config.vocab_size,
        context_length=context_length,
        hidden_size=config.hidden_size,
        norm=NormSpec(config.layer_norm_epsilon, centered=True),
        tied_head=config.tie_word_embeddings,
        names=names,
    )


def _alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for a power of two of the heads. The rest fall between its terms."""
    whole = 1 << heads.bit_length() - 1
    steps = [*range(1, whole + 1), *(index + 0.5 for index in range(heads - whole))]
    return tuple(2 ** (-8 * step / whole) for step in steps)
