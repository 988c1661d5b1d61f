"""Gemma 4, whose sliding and full layers have heads of different sizes."""

import re

from nereid.errors import StartupError
from nereid.model.gguf.architectures.common import (
    LAYER,
    Architecture,
    Values,
    expert_names,
    layer_names,
    read_layer_types,
    read_rope_divisors,
    read_sizes,
)
from nereid.model.gguf.architectures.gemma import GEMMA_NAMES
from nereid.model.gguf.converted import ConvertedTensor
from nereid.model.gguf.header import Header, MetadataSection

NAMES = (
    GEMMA_NAMES
    | expert_names("experts")
    | layer_names(
        inp_gate="per_layer_input_gate",
        proj="per_layer_projection",
        post_norm="post_per_layer_input_norm",
        ffn_gate_inp="router.proj",
        pre_ffw_norm_2="pre_feedforward_layernorm_2",
        post_ffw_norm_1="post_feedforward_layernorm_1",
        post_ffw_norm_2="post_feedforward_layernorm_2",
    )
    | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        "blk.layer_output_scale.weight": LAYER + "layer_scalar",
        "blk.ffn_gate_inp.scale": LAYER + "router.scale",
        "blk.ffn_down_exps.scale": LAYER + "router.per_expert_scale",
    }
)
KV_TENSOR = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_")
# The converter stops a pair from rotating by dividing its frequency by 1e30.
STOPPING_DIVISOR = 1e20


def _gemma4(keys: MetadataSection, header: Header) -> Values:
    values = read_sizes(keys, header)
    layers = values["num_hidden_layers"]
    layer_types = read_layer_types(keys, layers, period=6)
    if layer_types[-1:] != ["full_attention"]:
        raise StartupError("its last layer has a sliding window, which gemma4 does not allow")
    shared = keys.number("attention.shared_kv_layers", 0)
    first_full = f"blk.{layer_types.index('full_attention')}"
    per_layer_table = header.tensors.get("per_layer_token_embd.weight")
    if per_layer_table:
        values["vocab_size_per_layer_input"] = per_layer_table.shape[0]
    values |= _heads(keys, layer_types) | _feed_forward(keys, layers, shared)
    return values | {
        "model_type": "gemma4_text",
        "layer_types": layer_types,
        "sliding_window": keys.number("attention.sliding_window"),
        "num_kv_shared_layers": shared,
        "attention_k_eq_v": f"{first_full}.attn_k.weight" in header.tensors
        and f"{first_full}.attn_v.weight" not in header.tensors,
        "hidden_size_per_layer_input": keys.number("embedding_length_per_layer_input", 0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
        "rope_parameters": _ropes(keys, header, values["global_head_dim"]),
    }


def _heads(keys: MetadataSection, layer_types: list[str]) -> Values:
    widths = {}
    for name, suffix in {"global_head_dim": "", "head_dim": "_swa"}.items():
        widths[name] = keys.number(f"attention.key_length{suffix}")
        keys.expect(f"attention.value_length{suffix}", widths[name])
        keys.expect(f"rope.dimension_count{suffix}", widths[name])
    counts = keys.per_layer("attention.head_count_kv", len(layer_types))
    by_type = dict(zip(layer_types, counts, strict=True))
    if counts != [by_type[kind] for kind in layer_types]:
        raise keys.refusal("attention.head_count_kv", counts)
    return widths | {
        "num_key_value_heads": by_type.get("sliding_attention", by_type["full_attention"]),
        "num_global_key_value_heads": by_type["full_attention"],
    }


def _feed_forward(keys: MetadataSection, layers: int, shared: int) -> Values:
    widths = keys.per_layer("feed_forward_length", layers)
    is_doubled = len(set(widths)) > 1
    if is_doubled and widths != [widths[0]] * (layers - shared) + [2 * widths[0]] * shared:
        raise keys.refusal("feed_forward_length", widths)
    values = {"intermediate_size": widths[0], "use_double_wide_mlp": is_doubled}
    experts = {
        "num_experts": keys.number("expert_count", 0),
        "top_k_experts": keys.number("expert_used_count", 0),
        "moe_intermediate_size": keys.number("expert_feed_forward_length", 0),
    }
    return values | (experts | {"enable_moe_block": True} if experts["num_experts"] else {})


def _ropes(keys: MetadataSection, header: Header, full_head_dim: int) -> Values:
    if not (divisors := read_rope_divisors(header, full_head_dim)):
        raise StartupError("it has no tensor rope_freqs.weight")
    rotated = divisors.count(1)
    if any(divisor < STOPPING_DIVISOR for divisor in divisors[rotated:]):
        raise StartupError("its rope_freqs do more than stop the last pairs from rotating")
    return {
        "sliding_attention": {
            "rope_type": "default",
            "rope_theta": keys.number("rope.freq_base_swa", 1e4),
        },
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": keys.number("rope.freq_base", 1e6),
            "partial_rotary_factor": rotated / len(divisors),
        },
    }


def _drop_unused_kv(stored: ConvertedTensor, config: Values) -> ConvertedTensor | None:
    """A checkpoint may keep key and value tensors for layers that use an earlier layer's cache."""
    first_shared = config["num_hidden_layers"] - config["num_kv_shared_layers"]
    match = KV_TENSOR.match(stored.key)
    return None if match and int(match[1]) >= first_shared else stored


GEMMA4 = Architecture(_gemma4, NAMES, _drop_unused_kv)
