"""Llama, Mistral, Mixtral, Qwen2, Qwen3 and Qwen3-MoE."""

import numpy as np

from nereid.errors import StartupError
from nereid.model.gguf.architectures.common import (
    DECODER_NAMES,
    Architecture,
    Values,
    expert_names,
    layer_names,
    read_decoder,
)
from nereid.model.gguf.converted import ConvertedTensor
from nereid.model.gguf.header import Header, MetadataSection

ROTATED_HEADS = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
MIXTRAL_NAMES = layer_names(
    ffn_gate_inp="block_sparse_moe.gate",
    ffn_gate_exps="block_sparse_moe.experts.{expert}.w1",
    ffn_down_exps="block_sparse_moe.experts.{expert}.w2",
    ffn_up_exps="block_sparse_moe.experts.{expert}.w3",
)
QWEN_EXPERT_NAMES = layer_names(ffn_gate_inp="mlp.gate") | expert_names("mlp.experts")


def _llama(keys: MetadataSection, header: Header) -> Values:
    values, window = read_decoder(keys, header), keys.number("attention.sliding_window", 0) or None
    if experts := keys.number("expert_count", 0):
        return values | {
            "model_type": "mixtral",
            "sliding_window": window,
            "num_local_experts": experts,
            "num_experts_per_tok": keys.number("expert_used_count"),
        }
    if window:
        return values | {"model_type": "mistral", "sliding_window": window}
    return values | {"model_type": "llama"}


def _separate_rotary_pairs(stored: ConvertedTensor, config: Values) -> ConvertedTensor:
    """The converter puts two rows that rotate together side by side, not half a head apart."""
    if (module := stored.key.split(".")[-2]) not in ROTATED_HEADS:
        return stored
    rows, heads = stored.shape[0], config[ROTATED_HEADS[module]]
    if rows % (2 * heads):
        raise StartupError(f"{stored.title} has no {heads} heads")
    return stored.with_rows(np.arange(rows).reshape(heads, -1, 2).swapaxes(1, 2).ravel())


def _qwen2(keys: MetadataSection, header: Header) -> Values:
    return read_decoder(keys, header) | {"model_type": "qwen2"}


def _qwen3(keys: MetadataSection, header: Header) -> Values:
    return read_decoder(keys, header) | {"model_type": "qwen3"}


def _qwen3_moe(keys: MetadataSection, header: Header) -> Values:
    return read_decoder(keys, header) | {
        "model_type": "qwen3_moe",
        "num_experts": keys.number("expert_count"),
        "num_experts_per_tok": keys.number("expert_used_count"),
        "moe_intermediate_size": keys.number("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


LLAMA = Architecture(_llama, DECODER_NAMES | MIXTRAL_NAMES, _separate_rotary_pairs)
QWEN2 = Architecture(_qwen2, DECODER_NAMES)
QWEN3 = Architecture(_qwen3, DECODER_NAMES)
QWEN3_MOE = Architecture(_qwen3_moe, DECODER_NAMES | QWEN_EXPERT_NAMES)
