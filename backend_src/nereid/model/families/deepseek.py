"""DeepSeek-V2 and V3."""

import math
from dataclasses import replace

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.families.llamas import LLAMA_NAMES, llama
from nereid.model.spec import DecoderSpec, LatentNames, LatentSpec, LayerSpec, MixtureSpec
from nereid.ops.interface import Routing

V2_NAMES = replace(
    LLAMA_NAMES,
    qkv=("self_attn.q_proj",),
    latent=LatentNames(
        query_down="self_attn.q_a_proj",
        query_norm="self_attn.q_a_layernorm",
        query_up="self_attn.q_b_proj",
        down="self_attn.kv_a_proj_with_mqa",
        norm="self_attn.kv_a_layernorm",
        up="self_attn.kv_b_proj",
    ),
)
# A layer with an `eh_proj` predicts the token after the next, and is no part of the decoder.
V3_NAMES = replace(V2_NAMES, foreign=r"layers\.\d+\.(?=eh_proj\.)")


def deepseek_v2(config: PretrainedConfig) -> DecoderSpec:
    # transformers and DeepSeek's own code differ on norm_topk_prob. No published model sets it.
    parts.require(config, scoring_func="softmax", norm_topk_prob=False, rope_interleave=True)
    routing = Routing(config.num_experts_per_tok, normalized=False)
    if config.topk_method == "group_limited_greedy":
        routing = _in_groups(routing, config)
    else:
        parts.require(config, topk_method="greedy")
    return _deepseek(config, routing, biased=False)


def deepseek_v3(config: PretrainedConfig) -> DecoderSpec:
    parts.require(config, scoring_func="sigmoid", topk_method="noaux_tc")
    routing = Routing(
        config.num_experts_per_tok,
        sigmoid=True,
        group_top=2,
        normalized=bool(config.norm_topk_prob),
    )
    return replace(_deepseek(config, _in_groups(routing, config), biased=True), names=V3_NAMES)


def _in_groups(routing: Routing, config: PretrainedConfig) -> Routing:
    groups = config.n_group or 1
    return replace(routing, groups=groups, chosen_groups=config.topk_group or groups)


def _deepseek(config: PretrainedConfig, routing: Routing, biased: bool) -> DecoderSpec:
    parts.require(config, moe_layer_freq=1, num_key_value_heads=config.num_attention_heads)
    latent = LatentSpec(
        size=config.kv_lora_rank,
        query_size=config.q_lora_rank,
        key_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        paired_rope=bool(getattr(config, "rope_interleave", True)),
    )
    scale, rope = (latent.key_dim + latent.rope_dim) ** -0.5, config.rope_parameters
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2
    spec = replace(
        llama(config),  # the config's head_dim is the rope's
        names=V2_NAMES,
        layers=(LayerSpec(scale),) * config.num_hidden_layers,
        kv_heads=1,
        head_dim=latent.size + latent.rope_dim,
        latent=latent,
    )
    mixture = MixtureSpec(
        count=config.n_routed_experts,
        size=config.moe_intermediate_size,
        routing=replace(routing, scale=config.routed_scaling_factor),
        shared_size=config.moe_intermediate_size * (config.n_shared_experts or 0),
        biased=biased,
    )
    sparse = range(config.first_k_dense_replace or 0, config.num_hidden_layers)
    return parts.with_experts(spec, mixture, sparse)
