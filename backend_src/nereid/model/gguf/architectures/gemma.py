"""Gemma 2 and Gemma 3."""

from dataclasses import replace

from nereid.model.gguf.architectures.common import (
    DECODER_NAMES,
    Architecture,
    Values,
    layer_names,
    minus_one,
    read_decoder,
    read_layer_types,
)
from nereid.model.gguf.converted import ConvertedTensor
from nereid.model.gguf.header import Header, MetadataSection

GEMMA_NAMES = DECODER_NAMES | layer_names(
    ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm"
)


def _gemma2(keys: MetadataSection, header: Header) -> Values:
    values = read_decoder(keys, header)
    keys.expect("rope.freq_base_swa", values["rope_theta"])
    values |= _attention(keys, values, window=4096, period=2, layers_of_27b=46)
    return values | {
        "model_type": "gemma2",
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0),
    }


def _gemma3(keys: MetadataSection, header: Header) -> Values:
    values = read_decoder(keys, header, theta=1e6)
    values |= _attention(keys, values, window=0, period=6, layers_of_27b=62)
    return values | {
        "model_type": "gemma3_text",
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 1e4),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def _attention(
    keys: MetadataSection, values: Values, window: int, period: int, layers_of_27b: int
) -> Values:
    layers, window = values["num_hidden_layers"], keys.number("attention.sliding_window", window)
    layer_types = read_layer_types(keys, layers, period)
    # The file does not give the scale. Only the 27B model's differs from the head's width, and
    # llama.cpp too recognizes that model by its depth.
    width = values["hidden_size"] // values["num_attention_heads"]
    return {
        "query_pre_attn_scalar": width if layers == layers_of_27b else values["head_dim"],
        "sliding_window": window or values["max_position_embeddings"],
        "layer_types": layer_types if window else ["full_attention"] * layers,
    }


def _unshift_norms(stored: ConvertedTensor, config: Values) -> ConvertedTensor:
    return replace(stored, undo=minus_one) if stored.key.endswith("norm.weight") else stored


GEMMA2 = Architecture(_gemma2, GEMMA_NAMES, _unshift_norms)
GEMMA3 = Architecture(_gemma3, GEMMA_NAMES, _unshift_norms)
