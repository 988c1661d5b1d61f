"""The description of a GGUF architecture, and the keys and tensor names that most of them share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nereid.errors import StartupError
from nereid.model.gguf.converted import ConvertedTensor
from nereid.model.gguf.header import Header, MetadataSection

Values = dict[str, Any]  # of a config.json

ROPE_FREQS = "rope_freqs.weight"
LAYER = "model.layers.{layer}."


def _unchanged(stored: ConvertedTensor, config: Values) -> ConvertedTensor:
    return stored


@dataclass(frozen=True)
class Architecture:
    """How to undo the conversion of one architecture, in its config and its tensors."""

    read_config: Callable[[MetadataSection, Header], Values]
    # From llama.cpp's name of a module or tensor, without its layer's number, to transformers'.
    names: dict[str, str]
    # Undoes the converter's other changes to a renamed tensor. None drops the tensor.
    restore: Callable[[ConvertedTensor, Values], ConvertedTensor | None] = _unchanged
    gates_attention: bool = False  # the query's matrix also gives a gate for each output


def layer_names(**modules: str) -> dict[str, str]:
    return {f"blk.{name}": LAYER + original for name, original in modules.items()}


def expert_names(parent: str) -> dict[str, str]:
    return {
        f"blk.ffn_{part}_exps": f"{LAYER}{parent}.{{expert}}.{part}_proj"
        for part in ("gate", "up", "down")
    }


DECODER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
} | layer_names(
    attn_norm="input_layernorm",
    attn_q="self_attn.q_proj",
    attn_k="self_attn.k_proj",
    attn_v="self_attn.v_proj",
    attn_q_norm="self_attn.q_norm",
    attn_k_norm="self_attn.k_norm",
    attn_output="self_attn.o_proj",
    post_attention_norm="post_attention_layernorm",
    ffn_norm="post_attention_layernorm",
    ffn_gate="mlp.gate_proj",
    ffn_up="mlp.up_proj",
    ffn_down="mlp.down_proj",
)


def minus_one(gains: Tensor) -> Tensor:
    """For a norm that multiplies by 1 + gain, the converter stores that sum."""
    return gains - 1


def read_sizes(keys: MetadataSection, header: Header) -> Values:
    """Reads the sizes that are one number for the whole model in every architecture."""
    return {
        "num_hidden_layers": keys.number("block_count"),
        "max_position_embeddings": keys.number("context_length"),
        "hidden_size": keys.number("embedding_length"),
        "num_attention_heads": keys.number("attention.head_count"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
    }


def read_heads(keys: MetadataSection, sizes: Values) -> Values:
    heads = sizes["num_attention_heads"]
    head_dim = keys.number("attention.key_length", sizes["hidden_size"] // heads)
    keys.expect("attention.value_length", head_dim)
    kv_heads = keys.number("attention.head_count_kv", heads)
    return {"num_key_value_heads": kv_heads, "head_dim": head_dim}


def read_decoder(keys: MetadataSection, header: Header, theta: float = 1e4) -> Values:
    """The config of a decoder whose layers are all alike, and rotate the whole of each head."""
    values = read_sizes(keys, header)
    values |= read_heads(keys, values)
    keys.expect("rope.dimension_count", values["head_dim"])
    values["intermediate_size"] = keys.number("feed_forward_length")
    values["mlp_bias"] = "blk.0.ffn_down.bias" in header.tensors
    values["rope_theta"] = keys.number("rope.freq_base", theta)
    scaling = read_rope_scaling(keys, header, values)
    return values | ({"rope_scaling": scaling} if scaling else {})


def read_rope_scaling(keys: MetadataSection, header: Header, values: Values) -> Values:
    kind, length = keys.take("rope.scaling.type", "linear"), values["max_position_embeddings"]
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0)) or 1.0
    original = keys.number("rope.scaling.original_context_length", length)
    keys.expect("rope.scaling.attn_factor", 1)
    keys.expect("rope.scaling.yarn_attn_factor", 1)
    keys.expect("rope.scaling.yarn_ext_factor", 1)
    divisors = read_rope_divisors(header, values["head_dim"])
    if kind not in ("none", "linear", "yarn") or (divisors and kind == "yarn"):
        raise keys.refusal("rope.scaling.type", kind)
    factor = 1.0 if kind == "none" else factor
    if divisors:
        # Up to its original length, longrope is just a divisor for each frequency.
        divisors = [each * factor for each in divisors]
        return {
            "rope_type": "longrope",
            "short_factor": divisors,
            "long_factor": divisors,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": length,
        }
    if kind == "yarn":
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": keys.number("rope.scaling.yarn_truncate", True),
        }
    return {"rope_type": "linear", "factor": factor} if factor != 1 else {}


def read_rope_divisors(header: Header, head_dim: int) -> list[float]:
    """What each rotary frequency is divided by. Empty if the file has no `rope_freqs`."""
    if not (entry := header.tensors.get(ROPE_FREQS)):
        return []
    if entry.shape != (head_dim // 2,):
        raise StartupError(f"its {entry.shape[0]} rope_freqs do not fit heads of {head_dim}")
    return ConvertedTensor.of(ROPE_FREQS, entry).read().tolist()


def read_layer_types(keys: MetadataSection, layers: int, period: int) -> list[str]:
    """The file gives a flag for each layer, or a period whose last layer has no window."""
    slides = keys.take("attention.sliding_window_pattern", period)
    if not isinstance(slides, list):
        slides = [not slides or (index + 1) % slides > 0 for index in range(layers)]
    if len(slides) != layers:
        raise keys.refusal("attention.sliding_window_pattern", slides)
    return ["sliding_attention" if each else "full_attention" for each in slides]
