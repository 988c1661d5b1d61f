"""Llama: grouped-query attention and a gated MLP in every layer."""

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.spec import DecoderSpec


def llama(config: PretrainedConfig) -> DecoderSpec:
    layer = parts.layer(parts.attention(config), parts.mlp(config))
    return parts.decoder(config, [layer] * config.num_hidden_layers)


def idefics3(config: PretrainedConfig) -> DecoderSpec:
    """Idefics 3 and SmolVLM, whose text model is a Llama."""
    parts.require(config.text_config, model_type="llama")
    return parts.text_model(llama)(config)
