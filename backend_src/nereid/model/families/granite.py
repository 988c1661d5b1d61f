"""Granite 4: Mamba2 and attention layers, with multipliers on the residuals and the logits."""

import math
from dataclasses import replace

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.layers.base import SublayerSpec
from nereid.model.layers.block import LayerSpec
from nereid.model.layers.experts import ExpertsSpec
from nereid.model.layers.mamba2 import Mamba2Spec
from nereid.model.layers.mlp import MlpSpec
from nereid.model.spec import DecoderSpec, TensorNames
from nereid.ops.interface import Routing

# From the published names of the experts to those of transformers' modules.
NAMES = TensorNames(
    renames=(
        (r"moe\.input_linear\.weight$", "moe.experts.gate_up_proj"),
        (r"moe\.output_linear\.weight$", "moe.experts.down_proj"),
        (r"moe\.router\.layer\.", "moe.router."),
    )
)


def granite_hybrid(config: PretrainedConfig) -> DecoderSpec:
    parts.require(config, hidden_act="silu", time_step_limit=(0, math.inf))
    parts.require_multiple(config, "mamba_n_heads", "mamba_n_groups")
    attention = parts.attention(config, has_rope=config.position_embedding_type == "rope")
    mamba = Mamba2Spec(
        module="mamba",
        heads=config.mamba_n_heads,
        key_heads=config.mamba_n_groups,
        key_dim=config.mamba_d_state,
        value_dim=config.mamba_d_head,
        taps=config.mamba_d_conv,
        bias=config.mamba_proj_bias,
        conv_bias=config.mamba_conv_bias,
    )
    attention = replace(attention, scale=config.attention_multiplier)
    feed_forward, layers = _feed_forward(config), []
    for mixer in parts.by_layer_type(config, linear_attention=mamba, full_attention=attention):
        blocks = parts.layer(mixer, feed_forward).blocks
        layers.append(
            LayerSpec(tuple(replace(b, scale=config.residual_multiplier) for b in blocks))
        )
    return replace(
        parts.decoder(config, layers),
        names=NAMES,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _feed_forward(config: PretrainedConfig) -> SublayerSpec:
    modules = "input_linear", "output_linear"
    shared = MlpSpec(config.shared_intermediate_size, "silu", at="shared_mlp.", modules=modules)
    if not config.num_local_experts:
        return shared
    return ExpertsSpec(
        config.num_local_experts,
        config.intermediate_size,
        Routing(config.num_experts_per_tok),
        "silu",
        shared=shared,
        at=("block_sparse_moe.",),
        router="router",
    )
