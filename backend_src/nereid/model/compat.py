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
    if not IS_OLD:
        return transformers.AutoConfig.for_model(model_type, **values)
    given = values.get("rope_scaling") or values.get("rope_parameters") or {}
    rest = {k: v for k, v in values.items() if k not in ("rope_scaling", "rope_parameters")}
    config = transformers.AutoConfig.for_model(model_type, **rest)
    dtype = values.get("dtype") or values.get("torch_dtype")
    config.dtype = dtype and getattr(torch, dtype)
    if hasattr(config, "rope_local_base_freq") or any(isinstance(v, dict) for v in given.values()):
        raise StartupError("a rope for each kind of layer needs transformers 5")
    if hasattr(config, "rope_theta"):
        rope = {"rope_type": given.get("type", "default"), "rope_theta": config.rope_theta}
        if share := getattr(config, "partial_rotary_factor", None):
            rope["partial_rotary_factor"] = share
        rope |= given
        rope[ORIGINAL] = getattr(
            config, ORIGINAL, rope.get(ORIGINAL, config.max_position_embeddings)
        )
        config.rope_parameters = rope
    return config


def scaled_rope(config: Any) -> tuple[Tensor, float]:
    """The frequencies and the amplitude, for any `rope_type` but the default."""
    rope = config.rope_parameters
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
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, "cpu")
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
