"""EAGLE's drafters, whose layers are Llama's whatever model they draft for."""

from typing import Any

from nereid.model.families.configs import make_config
from nereid.model.families.llama import llama
from nereid.model.spec import DecoderSpec

# What a config.json of EAGLE's says that it is, by the version of EAGLE.
EAGLE_IDENTITY = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
EAGLE3_IDENTITY = {"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"]}


def eagle_layers(values: dict[str, Any]) -> DecoderSpec:
    return llama(make_config("llama", {k: v for k, v in values.items() if k != "model_type"}))
