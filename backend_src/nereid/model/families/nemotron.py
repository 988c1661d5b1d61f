"""Nemotron-H and Nemotron 3, whose layers are each only Mamba2, attention, an MLP or experts."""

import math
from dataclasses import replace

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.families.deepseek import SELECTION_BIAS, sigmoid_routing
from nereid.model.layers.base import SublayerSpec
from nereid.model.layers.block import BlockSpec, LayerSpec
from nereid.model.layers.experts import ExpertsSpec
from nereid.model.layers.mamba2 import Mamba2Spec
from nereid.model.layers.mlp import MlpSpec
from nereid.model.spec import DecoderSpec, NormSpec, TensorNames

NAMES = TensorNames(
    prefix="backbone.",
    embedding="embeddings",
    final_norm="norm_f",
    foreign=r"mtp\.",
    renames=((r"^model\.", ""),),
)
UNGATED = ("up_proj", "down_proj")


def nemotron_h(config: PretrainedConfig) -> DecoderSpec:
    parts.require(config, mamba_hidden_act="silu", time_step_limit=(0, math.inf))
    parts.require_multiple(config, "mamba_num_heads", "n_groups")
    attention = replace(
        parts.attention(config, has_rope=False),
        qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        out="mixer.o_proj",
        qkv_bias=False,
        out_bias=False,
    )
    mamba = Mamba2Spec(
        module="mixer",
        heads=config.mamba_num_heads,
        key_heads=config.n_groups,
        key_dim=config.ssm_state_size,
        value_dim=config.mamba_head_dim,
        taps=config.conv_kernel,
        bias=config.use_bias,
        conv_bias=config.use_conv_bias,
    )
    activation = parts.activation(config.mlp_hidden_act)
    mlp = MlpSpec(config.intermediate_size, activation, False, config.mlp_bias, "mixer.", UNGATED)
    kinds: dict[str, SublayerSpec] = {"linear_attention": mamba, "full_attention": attention}
    if "moe" in config.layer_types:
        kinds["moe"] = _experts(config, mlp)
    sublayers = parts.by_layer_type(config, mlp=mlp, **kinds)
    layers = [LayerSpec((BlockSpec("norm", each),)) for each in sublayers]
    return replace(parts.decoder(config, layers, NormSpec(config.layer_norm_epsilon)), names=NAMES)


def _experts(config: PretrainedConfig, mlp: MlpSpec) -> ExpertsSpec:
    shared_size = config.moe_shared_expert_intermediate_size
    return ExpertsSpec(
        config.n_routed_experts,
        config.moe_intermediate_size,
        sigmoid_routing(config),
        mlp.activation,
        shared=replace(mlp, size=shared_size, at="mixer.shared_experts."),
        latent_size=config.moe_latent_size,
        latent_bias=mlp.bias,
        at=("mixer.",),
        modules=UNGATED,
        fused=UNGATED,
        selection_bias=SELECTION_BIAS,
    )
