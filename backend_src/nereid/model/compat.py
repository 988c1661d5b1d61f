"""Reads checkpoints as transformers 5 does, also under 4.55, which optimum-habana pins.

Left alone, 4.55 ignores `rope_parameters` and `dtype`, and the `factor` of yarn and longrope.
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nereid.errors import StartupError

IS_OLD = transformers.__version__.startswith("4.")
ORIGINAL = "original_max_position_embeddings"


def make_config(model_type: str, values: dict[str, Any]) -> Any:
    """From a config.json that either version saved. It has `dtype` and any `rope_parameters`."""
    if model_type == "gemma3":
        return _with_text_config("gemma3", "gemma3_text", values)
    if model_type == "gemma3_text" and "type" in (scaling := values.get("rope_scaling") or {}):
        # Version 5 would ignore the older name, for this family alone.
        values = values | {"rope_scaling": {"rope_type": scaling["type"]} | scaling}
    if model_type == "mixtral" and not values.get("head_dim"):
        # Left as None, it would fail with most rope scalings.
        values = values | {"head_dim": values["hidden_size"] // values["num_attention_heads"]}
    if not IS_OLD:
        return transformers.AutoConfig.for_model(model_type, **values)
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    rest = {k: v for k, v in values.items() if k not in ("rope_scaling", "rope_parameters")}
    if model_type == "qwen3_moe" and "num_local_experts" in rest:
        rest["num_experts"] = rest.pop("num_local_experts")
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
        raise StartupError("a rope for each kind of layer needs transformers 5")
    elif hasattr(config, "rope_theta"):
        config.rope_parameters = _whole_rope(config, config.rope_theta, given)
    return config


def _with_text_config(model_type: str, text_type: str, values: dict[str, Any]) -> Any:
    text = {k: v for k, v in (values.get("text_config") or {}).items() if k != "model_type"}
    rest = {k: v for k, v in values.items() if k not in ("text_config", "vision_config")}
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
    rope[ORIGINAL] = getattr(config, ORIGINAL, rope.get(ORIGINAL, config.max_position_embeddings))
    return rope


def scaled_rope(config: Any, layer_type: str | None = None) -> tuple[Tensor, float]:
    """The frequencies and the amplitude, for any `rope_type` but the default."""
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    which = {} if IS_OLD else {"layer_type": layer_type}
    if IS_OLD:
        length = config.max_position_embeddings
        if rope["rope_type"] in ("yarn", "longrope") and rope.get("factor"):
            length = rope["factor"] * rope[ORIGINAL]  # their factor is the ratio of the two
        config = SimpleNamespace(
            rope_scaling={"factor": None} | rope,
            rope_theta=rope["rope_theta"],
            partial_rotary_factor=rope.get("partial_rotary_factor", 1),
            head_dim=getattr(config, "head_dim", None)
            or config.hidden_size // config.num_attention_heads,
            hidden_size=config.hidden_size,
            num_attention_heads=config.num_attention_heads,
            max_position_embeddings=length,
            original_max_position_embeddings=rope[ORIGINAL],
        )
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, "cpu", **which)
    return frequencies, amplitude


def load_tokenizer(copies: Path, config: Any) -> Any:
    """May change the files in `copies`."""
    path = copies / "tokenizer_config.json"
    values = json.loads(path.read_bytes()) if IS_OLD and path.exists() else {}
    if values.get("backend") == "tokenizers":
        # Version 5 saved it, with all its rules in tokenizer.json. 4.55's classes would add theirs.
        values["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(values.get("extra_special_tokens"), list):
            values["additional_special_tokens"] = values.pop("extra_special_tokens")
        path.write_text(json.dumps(values))
    return transformers.AutoTokenizer.from_pretrained(
        copies, config=config, trust_remote_code=False
    )


def special_tokens(tokenizer: Any) -> dict[str, str]:
    """Those with a name. 4.55 adds a list of the others."""
    return {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
