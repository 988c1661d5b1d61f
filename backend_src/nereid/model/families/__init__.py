"""The model families, each a function from transformers' config to a DecoderSpec."""

from collections.abc import Callable
from dataclasses import replace

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.families.deepseek import deepseek_v2, deepseek_v3
from nereid.model.families.gemma import gemma2, gemma3, gemma3_text
from nereid.model.families.gpt import bloom, gpt2
from nereid.model.families.llamas import llama, mistral, mixtral, qwen2, qwen3, qwen3_moe
from nereid.model.spec import DecoderSpec

__all__ = ["FAMILIES", "family_spec", "llama"]

FAMILIES: dict[str, Callable[[PretrainedConfig], DecoderSpec]] = {
    "llama": llama,
    "mistral": mistral,
    "mixtral": mixtral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "gemma2": gemma2,
    "gemma3": gemma3,
    "gemma3_text": gemma3_text,
    "deepseek_v2": deepseek_v2,
    "deepseek_v3": deepseek_v3,
    "gpt2": gpt2,
    "bloom": bloom,
}


def family_spec(config: PretrainedConfig) -> DecoderSpec:
    for each in (config, config.get_text_config()):
        parts.require(each, is_causal=True)
    spec = FAMILIES[config.model_type](config)
    return replace(spec, context_length=min(spec.context_length, parts.LONGEST_CONTEXT))
