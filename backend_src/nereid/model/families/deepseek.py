"""DeepSeek-V2 and V3, whose experts and layer for multi-token prediction others have taken up."""

import math
from dataclasses import replace

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.layers.base import SublayerSpec
from nereid.model.layers.experts import ExpertsSpec
from nereid.model.layers.latent_attention import LatentAttentionSpec
from nereid.model.spec import DecoderSpec, MtpSpec
from nereid.ops.interface import Routing

SELECTION_BIAS = "gate.e_score_correction_bias"


def deepseek_v2(config: PretrainedConfig) -> DecoderSpec:
    # transformers and DeepSeek's own code differ on norm_topk_prob. No published model sets it.
    parts.require(config, scoring_func="softmax", norm_topk_prob=False, rope_interleave=True)
    routing = Routing(
        config.num_experts_per_tok, normalized=False, scale=config.routed_scaling_factor
    )
    if config.topk_method == "group_limited_greedy":
        routing = _in_groups(routing, config)
    else:
        parts.require(config, topk_method="greedy")
    return _dense_then_sparse(config, _latent_attention(config), routing, None)


def deepseek_v3(config: PretrainedConfig) -> DecoderSpec:
    parts.require(config, scoring_func="sigmoid", topk_method="noaux_tc")
    return like_deepseek_v3(config, _latent_attention(config))


def like_deepseek_v3(config: PretrainedConfig, mixer: SublayerSpec) -> DecoderSpec:
    spec = _dense_then_sparse(config, mixer, sigmoid_routing(config), SELECTION_BIAS)
    mtp = MtpSpec(
        at=f"layers.{len(spec.layers)}.",
        layer=spec.layers[-1],
        layer_at="",
        embedding_norm="enorm",
        hidden_norm="hnorm",
        projection="eh_proj",
        final_norm="shared_head.norm",
    )
    # A layer with an `eh_proj` predicts a later token, and is no part of the decoder.
    names = replace(spec.names, foreign=r"layers\.\d+\.(?=eh_proj\.)")
    return replace(spec, names=names, mtp=mtp)


def sigmoid_routing(config: PretrainedConfig) -> Routing:
    routing = Routing(
        config.num_experts_per_tok,
        sigmoid=True,
        group_top=2,
        normalized=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
    )
    return _in_groups(routing, config)


def _in_groups(routing: Routing, config: PretrainedConfig) -> Routing:
    groups = config.n_group or 1
    return replace(routing, groups=groups, chosen_groups=config.topk_group or groups)


def _latent_attention(config: PretrainedConfig) -> LatentAttentionSpec:
    parts.require(config, num_key_value_heads=config.num_attention_heads)
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    rope = config.rope_parameters
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    return LatentAttentionSpec(
        heads=config.num_attention_heads,
        scale=scale,
        rope=parts.rope(config, config.qk_rope_head_dim),
        size=config.kv_lora_rank,
        query_size=config.q_lora_rank,
        key_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        paired_rope=bool(getattr(config, "rope_interleave", True)),
        bias=config.attention_bias,
    )


def _dense_then_sparse(
    config: PretrainedConfig, mixer: SublayerSpec, routing: Routing, selection_bias: str | None
) -> DecoderSpec:
    parts.require(config, moe_layer_freq=1)
    mlp, count = parts.mlp(config), config.num_hidden_layers
    layers = [parts.layer(mixer, mlp)] * min(config.first_k_dense_replace or 0, count)
    if len(layers) < count:
        shared_size = config.moe_intermediate_size * (config.n_shared_experts or 0)
        experts = ExpertsSpec(
            config.n_routed_experts,
            config.moe_intermediate_size,
            routing,
            mlp.activation,
            shared=replace(mlp, size=shared_size, at="mlp.shared_experts.")
            if shared_size
            else None,
            selection_bias=selection_bias,
        )
        layers += [parts.layer(mixer, experts)] * (count - len(layers))
    return parts.decoder(config, layers)
