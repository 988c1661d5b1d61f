"""The model families, each a function from transformers' config to a DecoderSpec."""

from dataclasses import replace

from transformers import PretrainedConfig

from nereid.model.families import (
    deepseek,
    gemma,
    glm,
    gpt,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    nemotron,
    parts,
    qwen,
)
from nereid.model.spec import DecoderSpec

# By the `model_type` in config.json.
FAMILIES: dict[str, parts.Family] = {
    "llama": llama.llama,
    "idefics3": llama.idefics3,
    "smolvlm": llama.idefics3,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "ministral3": mistral.ministral3,
    "mistral3": mistral.mistral3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_vl": parts.text_model(qwen.qwen3_vl),
    "qwen3_vl_moe": parts.text_model(qwen.qwen3_vl_moe),
    "qwen3_next": qwen.qwen3_next,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_5": parts.text_model(qwen.qwen3_5),
    "qwen3_5_moe_text": qwen.qwen3_5_moe,
    "qwen3_5_moe": parts.text_model(qwen.qwen3_5_moe),
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3_text,
    "gemma3": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "gemma4": parts.text_model(gemma.gemma4),
    "deepseek_v2": deepseek.deepseek_v2,
    "deepseek_v3": deepseek.deepseek_v3,
    "glm4_moe": glm.glm4_moe,
    "gpt_oss": gpt_oss.gpt_oss,
    "granitemoehybrid": granite.granite_hybrid,
    "nemotron_h": nemotron.nemotron_h,
    "lfm2": lfm2.lfm2,
    "gpt2": gpt.gpt2,
    "bloom": gpt.bloom,
}
# Plain attention and a dense MLP in every layer, which is all that a vendor's whole model runs.
PLAIN_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def family_spec(config: PretrainedConfig) -> DecoderSpec:
    for each in (config, config.get_text_config()):
        parts.require(each, is_causal=True)
    spec = FAMILIES[config.model_type](config)
    return replace(spec, context_length=min(spec.context_length, parts.LONGEST_CONTEXT))
