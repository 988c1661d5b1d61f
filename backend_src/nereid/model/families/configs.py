"""Reads a config as transformers 5 does, also under 4.55, which optimum-habana pins.

Left alone, 4.55 ignores `rope_parameters` and `dtype`, and the `factor` of yarn and longrope.
"""

from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nereid.errors import StartupError
from nereid.model.compat import IS_TRANSFORMERS_4, UPGRADE_ADVICE

ORIGINAL_LENGTH = "original_max_position_embeddings"
# Models that also read images or sound, and the type of their text model unless they name one.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "idefics3": "llama",
    "smolvlm": "llama",
    "mistral3": "mistral",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
ANY_TEXT_MODEL = ("mistral3", "idefics3", "smolvlm")


def make_config(model_type: str, values: dict[str, Any]) -> Any:
    """Makes transformers' config from a config.json, with `dtype` and `rope_parameters` set."""
    if model_type not in transformers.CONFIG_MAPPING:
        raise StartupError(f"transformers lacks the architecture {model_type!r}; {UPGRADE_ADVICE}")
    if model_type in WRAPPERS:
        return _with_text_config(model_type, values)
    if model_type == "gemma3_text" and "type" in (scaling := values.get("rope_scaling") or {}):
        # Version 5 would ignore the older name, for this family alone.
        values = values | {"rope_scaling": {"rope_type": scaling["type"]} | scaling}
    if model_type == "mixtral" and not values.get("head_dim"):
        # Left as None, it would fail with most rope scalings.
        values = values | {"head_dim": values["hidden_size"] // values["num_attention_heads"]}
    # Recent versions save these under new names, but every version reads the old ones.
    if model_type in ("qwen3_moe", "qwen3_vl_moe_text"):
        values = {"num_experts" if k == "num_local_experts" else k: v for k, v in values.items()}
    if model_type == "granitemoehybrid" and (layers := values.get("layer_types")):
        old_names = {"linear_attention": "mamba", "full_attention": "attention"}
        values = values | {"layer_types": [old_names.get(name, name) for name in layers]}
    if not IS_TRANSFORMERS_4:
        return transformers.AutoConfig.for_model(model_type, **values)
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    rest = {k: v for k, v in values.items() if k not in ("rope_scaling", "rope_parameters")}
    config = transformers.AutoConfig.for_model(model_type, **rest)
    dtype = values.get("dtype") or values.get("torch_dtype")
    config.dtype = dtype and getattr(torch, dtype)
    if model_type == "gemma3_text":
        kinds = values.get("rope_parameters") or {}
        full = (kinds.get("full_attention") or {}) | (values.get("rope_scaling") or {})
        sliding = kinds.get("sliding_attention") or {}
        config.rope_parameters = {
            "full_attention": _whole_rope(config, config.rope_theta, full),
            "sliding_attention": _whole_rope(config, config.rope_local_base_freq, sliding),
        }
    elif hasattr(config, "rope_local_base_freq") or any(
        isinstance(v, dict) for v in given.values()
    ):
        raise StartupError(f"for a rope for each kind of layer, {UPGRADE_ADVICE}")
    elif hasattr(config, "rope_theta"):
        config.rope_parameters = _whole_rope(config, config.rope_theta, given)
    return config


def _with_text_config(model_type: str, values: dict[str, Any]) -> Any:
    text, parts = dict(values.get("text_config") or {}), ("text", "vision", "audio")
    named = text.pop("model_type", None)
    text_type = named if named and model_type in ANY_TEXT_MODEL else WRAPPERS[model_type]
    rest = {k: v for k, v in values.items() if k not in [f"{part}_config" for part in parts]}
    config = transformers.AutoConfig.for_model(model_type, **rest)
    config.text_config = make_config(text_type, text)
    dtype = values.get("dtype") or values.get("torch_dtype")
    config.dtype = getattr(torch, dtype) if dtype else config.text_config.dtype
    config.eos_token_id = values.get("eos_token_id", config.text_config.eos_token_id)
    return config


def _whole_rope(config: Any, theta: float, given: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_type": given.get("type", "default"), "rope_theta": theta}
    if share := getattr(config, "partial_rotary_factor", None):
        rope["partial_rotary_factor"] = share
    rope |= given
    rope[ORIGINAL_LENGTH] = getattr(
        config, ORIGINAL_LENGTH, rope.get(ORIGINAL_LENGTH, config.max_position_embeddings)
    )
    return rope


def scaled_rope(config: Any, layer_type: str | None = None) -> tuple[Tensor, float]:
    """Gives the frequencies and the amplitude of any `rope_type` but the default."""
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    which = {} if IS_TRANSFORMERS_4 else {"layer_type": layer_type}
    if IS_TRANSFORMERS_4:
        length = config.max_position_embeddings
        if rope["rope_type"] in ("yarn", "longrope") and rope.get("factor"):
            length = rope["factor"] * rope[ORIGINAL_LENGTH]  # their factor is the ratio of the two
        config = SimpleNamespace(
            rope_scaling={"factor": None} | rope,
            rope_theta=rope["rope_theta"],
            partial_rotary_factor=rope.get("partial_rotary_factor", 1),
            head_dim=getattr(config, "head_dim", None)
            or config.hidden_size // config.num_attention_heads,
            hidden_size=config.hidden_size,
            num_attention_heads=config.num_attention_heads,
            max_position_embeddings=length,
            original_max_position_embeddings=rope[ORIGINAL_LENGTH],
        )
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, "cpu", **which)
    return frequencies, amplitude
