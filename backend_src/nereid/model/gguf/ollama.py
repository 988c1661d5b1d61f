"""Ollama has its own converter. This rewrites its files' headers as llama.cpp's would be."""

import re
from typing import Any

VISION_KEY = re.compile(r"gemma3\.(mm|vision)\.")
VISION_TENSOR = re.compile(r"(mm|v)\.")
# Ollama writes a switch like add_bos_token for every special token.
IDLE_SWITCH = re.compile(r"tokenizer\.ggml\.add_(padding|unknown|cls|mask|seperator)_token")
RENAMED_KEYS = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
}
OMITTED = {
    "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
    "tokenizer.ggml.add_space_prefix": False,
}
# Every size of Gemma 3 that has a vision tower has this scaling.
OMITTED_WITH_VISION = {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}


def standard_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    kept = {
        RENAMED_KEYS.get(key, key): value
        for key, value in metadata.items()
        if not VISION_KEY.match(key) and not (IDLE_SWITCH.fullmatch(key) and not value)
    }
    if metadata.get("general.architecture") != "gemma3" or kept.keys() == metadata.keys():
        return kept
    # The converter versions that wrote this key also gave Gemma 2's cap to models that have none.
    if "gemma3.rope.global.freq_base" in metadata:
        kept.pop("gemma3.final_logit_softcapping", None)
    return OMITTED | (OMITTED_WITH_VISION if _has_vision(metadata) else {}) | kept


def is_vision_tensor(name: str, metadata: dict[str, Any]) -> bool:
    return bool(VISION_TENSOR.match(name)) and _has_vision(metadata)


def _has_vision(metadata: dict[str, Any]) -> bool:
    return any(map(VISION_KEY.match, metadata))
