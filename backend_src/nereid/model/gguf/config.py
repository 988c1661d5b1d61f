"""Turns a GGUF file's metadata into the values of a config.json."""

from collections.abc import Callable
from typing import Any

from nereid.errors import StartupError
from nereid.model.gguf.header import Header, Section

Values = dict[str, Any]

SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def architecture_of(header: Header) -> str:
    general = Section(header.metadata, "general.")
    general.expect("type", "model")
    name = str(general.take("architecture"))
    if name not in ARCHITECTURES:
        raise StartupError(f"its architecture {name!r} is not one of {', '.join(ARCHITECTURES)}")
    return name


def read_config(header: Header, rope_factors: list[float] | None) -> Values:
    architecture = architecture_of(header)
    keys = Section(header.metadata, f"{architecture}.")
    if "token_embd.weight" not in header.tensors:
        raise StartupError("it has no tensor token_embd.weight")
    values = {
        "vocab_size": keys.number("vocab_size", header.tensors["token_embd.weight"].shape[0]),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if architecture != "gpt2":
        values |= _sizes(keys, header)
        values |= _rope(keys, values, rope_factors, 1e6 if architecture == "gemma3" else 1e4)
    values |= ARCHITECTURES[architecture](keys, values)
    keys.expect("attention.causal", True)
    keys.expect("expert_gating_func", 1)  # softmax
    keys.expect("expert_weights_scale", 0, 1)
    for key in ("expert_count", "expert_used_count", "expert_shared_feed_forward_length"):
        keys.expect(key, 0)
    keys.check_all_taken(harmless=r"pooling_type|rope\.scaling\.finetuned")
    return values


def read_generation_config(header: Header) -> Values:
    keys = Section(header.metadata, "general.sampling.")
    given = {name: keys.number(key, None) for key, name in SAMPLING.items()}
    values = {name: round(value, 6) for name, value in given.items() if value is not None}
    if values.get("top_k", 0) < 0:  # llama.cpp's word for none
        values["top_k"] = 0
    return values | {"do_sample": values.get("temperature", 0) > 0}


def _sizes(keys: Section, header: Header) -> Values:
    hidden, heads = keys.number("embedding_length"), keys.number("attention.head_count")
    head_dim = keys.number("attention.key_length", hidden // heads)
    keys.expect("attention.value_length", head_dim)
    keys.expect("rope.dimension_count", head_dim)
    return {
        "num_hidden_layers": keys.number("block_count"),
        "max_position_embeddings": keys.number("context_length"),
        "hidden_size": hidden,
        "intermediate_size": keys.number("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.number("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
    }


def _rope(keys: Section, values: Values, factors: list[float] | None, theta: float) -> Values:
    kind, length = keys.take("rope.scaling.type", "linear"), values["max_position_embeddings"]
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0)) or 1.0
    original = keys.number("rope.scaling.original_context_length", length)
    keys.expect("rope.scaling.attn_factor", 1)
    keys.expect("rope.scaling.yarn_attn_factor", 1)
    keys.expect("rope.scaling.yarn_ext_factor", 1)
    if kind not in ("none", "linear", "yarn") or (factors and kind == "yarn"):
        raise keys.refusal("rope.scaling.type", kind)
    factor, scaling = 1.0 if kind == "none" else factor, None
    if factors:
        if len(factors) != values["head_dim"] // 2:
            raise StartupError(f"its {len(factors)} rope_freqs do not fit its heads")
        # Up to its original length, longrope is just a divisor for each frequency.
        divisors = [each * factor for each in factors]
        scaling = {
            "rope_type": "longrope",
            "short_factor": divisors,
            "long_factor": divisors,
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": length,
        }
    elif kind == "yarn":
        scaling = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": keys.number("rope.scaling.yarn_truncate", True),
        }
    elif factor != 1:
        scaling = {"rope_type": "linear", "factor": factor}
    theta = keys.number("rope.freq_base", theta)
    return {"rope_theta": theta} | ({"rope_scaling": scaling} if scaling else {})


def _llama(keys: Section, values: Values) -> Values:
    window = keys.number("attention.sliding_window", 0) or None
    if experts := keys.number("expert_count", 0):
        return {
            "model_type": "mixtral",
            "sliding_window": window,
            "num_local_experts": experts,
            "num_experts_per_tok": keys.number("expert_used_count"),
        }
    return (
        {"model_type": "mistral", "sliding_window": window} if window else {"model_type": "llama"}
    )


def _qwen3_moe(keys: Section, values: Values) -> Values:
    return {
        "model_type": "qwen3_moe",
        "num_experts": keys.number("expert_count"),
        "num_experts_per_tok": keys.number("expert_used_count"),
        "moe_intermediate_size": keys.number("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _gemma2(keys: Section, values: Values) -> Values:
    keys.expect("rope.freq_base_swa", values["rope_theta"])
    return _gemma(keys, values, window=4096, period=2, layers_of_27b=46) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0),
    }


def _gemma3(keys: Section, values: Values) -> Values:
    return _gemma(keys, values, window=0, period=6, layers_of_27b=62) | {
        "model_type": "gemma3_text",
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 1e4),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def _gemma(keys: Section, values: Values, window: int, period: int, layers_of_27b: int) -> Values:
    layers, window = values["num_hidden_layers"], keys.number("attention.sliding_window", window)
    slides = keys.take("attention.sliding_window_pattern", period)
    if not isinstance(slides, list):
        slides = [not slides or (index + 1) % slides > 0 for index in range(layers)]
    # The file does not give the scale. llama.cpp too knows the one exception by its depth.
    width = values["hidden_size"] // values["num_attention_heads"]
    return {
        "query_pre_attn_scalar": width if layers == layers_of_27b else values["head_dim"],
        "sliding_window": window or values["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and s else "full_attention" for s in slides],
    }


def _gpt2(keys: Section, values: Values) -> Values:
    return {
        "model_type": "gpt2",
        "n_layer": keys.number("block_count"),
        "n_positions": keys.number("context_length"),
        "n_embd": keys.number("embedding_length"),
        "n_inner": keys.number("feed_forward_length"),
        "n_head": keys.number("attention.head_count"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


ARCHITECTURES: dict[str, Callable[[Section, Values], Values]] = {
    "llama": _llama,
    "qwen2": lambda keys, values: {"model_type": "qwen2"},
    "qwen3": lambda keys, values: {"model_type": "qwen3"},
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
}
