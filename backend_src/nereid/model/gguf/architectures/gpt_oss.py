"""gpt-oss. The converter has already taken apart its experts' interleaved gate and up rows."""

from nereid.model.gguf.architectures.common import (
    DECODER_NAMES,
    LAYER,
    Architecture,
    Values,
    expert_names,
    layer_names,
    read_decoder,
    read_layer_types,
)
from nereid.model.gguf.header import Header, MetadataSection

NAMES = (
    DECODER_NAMES
    | expert_names("mlp.experts")
    | layer_names(ffn_gate_inp="mlp.router")
    | {"blk.attn_sinks.weight": LAYER + "self_attn.sinks"}
)


def _gpt_oss(keys: MetadataSection, header: Header) -> Values:
    # Older files lack this key. The published models do not round the ends of YaRN's ramp.
    truncates = keys.number("rope.scaling.yarn_truncate", False)
    values = read_decoder(keys, header, theta=1.5e5)
    # transformers would take a missing scaling to mean the published one.
    scaling = values.setdefault("rope_scaling", {"rope_type": "default"})
    if scaling["rope_type"] == "yarn":
        scaling["truncate"] = truncates
    keys.expect("rope.freq_base_swa", values["rope_theta"])
    return values | {
        "model_type": "gpt_oss",
        "layer_types": read_layer_types(keys, values["num_hidden_layers"], period=2),
        "sliding_window": keys.number("attention.sliding_window"),
        "num_local_experts": keys.number("expert_count"),
        "num_experts_per_tok": keys.number("expert_used_count"),
        "intermediate_size": keys.number("expert_feed_forward_length"),
    }


GPT_OSS = Architecture(_gpt_oss, NAMES)
