"""Qwen3.5, dense or with experts: gated delta net layers, attention, and any MTP layers."""

import re
from dataclasses import replace

import numpy as np
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.gguf.architectures.common import (
    DECODER_NAMES,
    LAYER,
    Architecture,
    Values,
    layer_names,
    minus_one,
    read_heads,
    read_rope_scaling,
    read_sizes,
)
from nereid.model.gguf.architectures.llama import QWEN_EXPERT_NAMES
from nereid.model.gguf.converted import ConvertedTensor, Order
from nereid.model.gguf.header import Header, MetadataSection

NAMES = (
    DECODER_NAMES
    | layer_names(
        attn_qkv="linear_attn.in_proj_qkv",
        attn_gate="linear_attn.in_proj_z",
        ssm_alpha="linear_attn.in_proj_a",
        ssm_beta="linear_attn.in_proj_b",
        ssm_conv1d="linear_attn.conv1d",
        ssm_a="linear_attn.A_log",
        ssm_norm="linear_attn.norm",
        ssm_out="linear_attn.out_proj",
    )
    | {
        "blk.ssm_dt.bias": LAYER + "linear_attn.dt_bias",
        "blk.nextn.eh_proj": "mtp.fc",
        "blk.nextn.enorm": "mtp.pre_fc_norm_embedding",
        "blk.nextn.hnorm": "mtp.pre_fc_norm_hidden",
        "blk.nextn.shared_head_norm": "mtp.norm",
    }
)
SHARED_EXPERT_NAMES = layer_names(
    ffn_gate_inp_shexp="mlp.shared_expert_gate",
    ffn_gate_shexp="mlp.shared_expert.gate_proj",
    ffn_up_shexp="mlp.shared_expert.up_proj",
    ffn_down_shexp="mlp.shared_expert.down_proj",
)
IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")


def _dense(keys: MetadataSection, header: Header) -> Values:
    return _hybrid(keys, header) | {
        "model_type": "qwen3_5_text",
        "intermediate_size": keys.number("feed_forward_length"),
    }


def _moe(keys: MetadataSection, header: Header) -> Values:
    keys.take("feed_forward_length", None)  # no layer has a dense MLP
    return _hybrid(keys, header) | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": keys.number("expert_count"),
        "num_experts_per_tok": keys.number("expert_used_count"),
        "moe_intermediate_size": keys.number("expert_feed_forward_length"),
        "shared_expert_intermediate_size": keys.number("expert_shared_feed_forward_length"),
    }


def _hybrid(keys: MetadataSection, header: Header) -> Values:
    values = read_sizes(keys, header)
    values |= read_heads(keys, values)
    # The file counts the MTP layers among its blocks, after the others.
    blocks, mtp_layers = values["num_hidden_layers"], keys.number("nextn_predict_layers", 0)
    interval = keys.number("full_attention_interval", 4) or 1
    periodic = [(index + 1) % interval > 0 for index in range(blocks)]
    recurrent = keys.per_layer("attention.recurrent_layers", blocks, periodic)
    key_heads, value_heads = keys.number("ssm.group_count"), keys.number("ssm.time_step_rank")
    if not 0 < key_heads <= value_heads or value_heads % key_heads:
        raise StartupError(f"its {value_heads} value heads cannot share {key_heads} key heads")
    return values | {
        "num_hidden_layers": blocks - mtp_layers,
        "mtp_num_hidden_layers": mtp_layers,
        "layer_types": [
            "linear_attention" if each else "full_attention"
            for each in recurrent[: blocks - mtp_layers]
        ],
        "linear_conv_kernel_dim": keys.number("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.number("ssm.state_size"),
        "linear_value_head_dim": keys.number("ssm.inner_size") // value_heads,
        "rope_parameters": _rope(keys, header, values),
    }


def _rope(keys: MetadataSection, header: Header, values: Values) -> Values:
    return {
        "rope_type": "default",
        "rope_theta": keys.number("rope.freq_base", 1e4),
        "partial_rotary_factor": keys.number("rope.dimension_count") / values["head_dim"],
        "mrope_section": keys.take("rope.dimension_sections")[:3],  # the fourth is padding
        "mrope_interleaved": True,
    } | read_rope_scaling(keys, header, values)


def _restore(stored: ConvertedTensor, config: Values) -> ConvertedTensor:
    match, layers = IN_LAYER.fullmatch(stored.key), config["num_hidden_layers"]
    if match and 0 <= (mtp_layer := int(match[1]) - layers) < config["mtp_num_hidden_layers"]:
        stored = replace(stored, key=f"mtp.layers.{mtp_layer}.{match[2]}")
    if ".linear_attn." in stored.key:
        return _restore_delta_net(stored, config)
    if "norm" in stored.key:
        return replace(stored, undo=minus_one)
    if stored.key.endswith("shared_expert_gate.weight") and len(stored.shape) == 1:
        return stored.unsqueezed(0)
    return stored


def _restore_delta_net(stored: ConvertedTensor, config: Values) -> ConvertedTensor:
    heads = _value_head_order(config, 1)
    values = _value_head_order(config, config["linear_value_head_dim"])
    queries_and_keys = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    channels = np.concatenate([np.arange(queries_and_keys), queries_and_keys + values])
    match stored.key.partition(".linear_attn.")[2].removesuffix(".weight"):
        case "in_proj_qkv":
            return stored.with_rows(channels)
        case "conv1d":
            return stored.with_rows(channels).unsqueezed(1)
        case "in_proj_z":
            return stored.with_rows(values)
        case "in_proj_a" | "in_proj_b" | "dt_bias":
            return stored.with_rows(heads)
        case "A_log":
            return replace(stored.with_rows(heads), undo=_log_of_negative)
        case "out_proj":
            return stored.with_columns(values)
    return stored


def _value_head_order(config: Values, width: int) -> Order:
    """transformers keeps a key head's value heads together. The file has each one's first value
    head, then each one's second, and so on.
    """
    places = np.arange(config["linear_num_value_heads"] * width)
    return places.reshape(-1, config["linear_num_key_heads"], width).swapaxes(0, 1).ravel()


def _log_of_negative(decay_rates: Tensor) -> Tensor:
    """The file holds -exp(A_log)."""
    return decay_rates.neg().log()


DENSE = Architecture(_dense, NAMES, _restore, gates_attention=True)
MOE = Architecture(
    _moe, NAMES | QWEN_EXPERT_NAMES | SHARED_EXPERT_NAMES, _restore, gates_attention=True
)
