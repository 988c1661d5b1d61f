"""Llama, whose layers EAGLE's drafters have too."""

from typing import Any

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.families.configs import make_config
from nereid.model.spec import DecoderSpec

# What a config.json of EAGLE's says that it is, by the version of EAGLE.
EAGLE_IDENTITY = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
EAGLE3_IDENTITY = {"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"]}


def llama(config: PretrainedConfig) -> DecoderSpec:
    layer = parts.layer(parts.attention(config), parts.mlp(config))
    return parts.decoder(config, [layer] * config.num_hidden_layers)


def eagle_layers(values: dict[str, Any]) -> DecoderSpec:
    return llama(make_config("llama", {k: v for k, v in values.items() if k != "model_type"}))
