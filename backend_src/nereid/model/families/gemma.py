"""Gemma 2, 3 and 4."""

from dataclasses import replace

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.layers.attention import AttentionSpec
from nereid.model.layers.block import BlockSpec, LayerSpec, ParallelSpec
from nereid.model.layers.experts import ExpertsSpec
from nereid.model.layers.layer_inputs import LayerInputGateSpec
from nereid.model.layers.mlp import MlpSpec
from nereid.model.spec import DecoderSpec, NormSpec
from nereid.ops.interface import Routing


def gemma2(config: PretrainedConfig) -> DecoderSpec:
    softcap = parts.positive(config, "attn_logit_softcapping")
    attention = replace(parts.attention(config), softcap=softcap)
    return _before_gemma4(config, parts.some_sliding(config, attention))


def gemma3_text(config: PretrainedConfig) -> DecoderSpec:
    parts.require(config, attn_logit_softcapping=None)  # which transformers would ignore
    return _before_gemma4(config, _attention_by_layer_type(config))


def gemma3(config: PretrainedConfig) -> DecoderSpec:
    parts.require(config.text_config, final_logit_softcapping=None)  # ignored inside this wrapper
    return parts.text_model(gemma3_text)(config)


def gemma4(config: PretrainedConfig) -> DecoderSpec:
    if config.use_bidirectional_attention != "vision":  # that affects only images
        parts.require(config, use_bidirectional_attention=False)
    if size := config.hidden_size_per_layer_input or 0:
        parts.require(config, vocab_size_per_layer_input=config.vocab_size)
    kinds, activation = config.layer_types, parts.activation(config.hidden_activation)
    own_kv = config.num_hidden_layers - config.num_kv_shared_layers
    last_of_kind = {kind: index for index, kind in enumerate(kinds[:own_kv])}
    layers = []
    for index, attention in enumerate(_attention_by_layer_type(config)):
        attention = replace(attention, scale=1.0, norms_values=True)
        if config.attention_k_eq_v and not attention.window:
            attention = replace(attention, qkv=(*attention.qkv[:2], attention.qkv[1]))
        mlp = MlpSpec(config.intermediate_size, activation)
        if index >= own_kv:
            attention = replace(attention, kv_layer=last_of_kind[kinds[index]])
            mlp = replace(mlp, size=2 * mlp.size) if config.use_double_wide_mlp else mlp
        blocks = _blocks(attention, mlp)
        if config.enable_moe_block:
            blocks[1] = _beside_experts(config, blocks[1])
        if size:
            gate = LayerInputGateSpec(size, activation)
            blocks.append(BlockSpec(None, gate, "post_per_layer_input_norm"))
        layers.append(LayerSpec(tuple(blocks), scale="layer_scalar"))
    return replace(_decoder(config, layers, norm_offset=0), layer_input_size=size)


def _beside_experts(config: PretrainedConfig, dense: BlockSpec) -> BlockSpec:
    experts = ExpertsSpec(
        config.num_experts,
        config.moe_intermediate_size,
        Routing(config.top_k_experts),
        parts.activation(config.hidden_activation),
        at=("",),
        router="router.proj",
        expert_scales="router.per_expert_scale",
        norms=("router.scale", "pre_feedforward_layernorm_2"),
    )
    branches = (
        replace(dense, post_norm="post_feedforward_layernorm_1"),
        BlockSpec(None, experts, "post_feedforward_layernorm_2"),
    )
    return BlockSpec(None, ParallelSpec(branches), dense.post_norm)


def _attention_by_layer_type(config: PretrainedConfig) -> list[AttentionSpec]:
    """Each kind of layer has its own rope and, from Gemma 4 on, its own heads."""
    kinds = {}
    for kind in {"sliding_attention", "full_attention"} & set(config.layer_types):
        own = config.per_layer_config[kind] if getattr(config, "is_heterogeneous", 0) else config
        attention = parts.attention(own, layer_type=kind)
        attention = replace(attention, query_key_norms=parts.QUERY_KEY_NORMS)
        kinds[kind] = parts.sliding(config, attention) if kind == "sliding_attention" else attention
    return parts.by_layer_type(config, **kinds)


def _before_gemma4(config: PretrainedConfig, mixers: list[AttentionSpec]) -> DecoderSpec:
    parts.require(config, use_bidirectional_attention=False)
    scale = config.query_pre_attn_scalar**-0.5
    mlp = MlpSpec(config.intermediate_size, parts.activation(config.hidden_activation))
    layers = [LayerSpec(tuple(_blocks(replace(each, scale=scale), mlp))) for each in mixers]
    return _decoder(config, layers, norm_offset=1)


def _blocks(attention: AttentionSpec, mlp: MlpSpec) -> list[BlockSpec]:
    return [
        BlockSpec("input_layernorm", attention, "post_attention_layernorm"),
        BlockSpec("pre_feedforward_layernorm", mlp, "post_feedforward_layernorm"),
    ]


def _decoder(config: PretrainedConfig, layers: list[LayerSpec], norm_offset: float) -> DecoderSpec:
    return replace(
        parts.decoder(config, layers, NormSpec(config.rms_norm_eps, offset=norm_offset)),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=parts.positive(config, "final_logit_softcapping"),
    )
