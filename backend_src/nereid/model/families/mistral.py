"""Mistral, Mixtral and Ministral 3, and Mistral 3, which wraps one of them to read images."""

from dataclasses import replace

from transformers import PretrainedConfig

from nereid.errors import StartupError
from nereid.model.families import parts
from nereid.model.families.configs import ORIGINAL_LENGTH
from nereid.model.layers.attention import QueryScaling
from nereid.model.layers.experts import ExpertsSpec
from nereid.model.spec import DecoderSpec
from nereid.ops.interface import Routing


def mistral(config: PretrainedConfig) -> DecoderSpec:
    attention, mlp = parts.attention(config), parts.mlp(config)
    if getattr(config, "layer_types", None):  # transformers opens such a one as Ministral
        mixers = parts.some_sliding(config, attention)
    else:
        mixers = [parts.sliding(config, attention)] * config.num_hidden_layers
    return parts.decoder(config, [parts.layer(mixer, mlp) for mixer in mixers])


def mixtral(config: PretrainedConfig) -> DecoderSpec:
    experts = ExpertsSpec(
        config.num_local_experts,
        config.intermediate_size,
        Routing(config.num_experts_per_tok),
        parts.activation(config.hidden_act),
        at=("block_sparse_moe.", "mlp."),
        modules=("w1", "w3", "w2"),
    )
    layer = parts.layer(parts.sliding(config, parts.attention(config)), experts)
    return parts.decoder(config, [layer] * config.num_hidden_layers)


def ministral3(config: PretrainedConfig) -> DecoderSpec:
    rope = config.rope_parameters
    scaling = QueryScaling(rope["llama_4_scaling_beta"], rope[ORIGINAL_LENGTH])
    attention = replace(parts.attention(config), query_scaling=scaling)
    layer = parts.layer(parts.sliding(config, attention), parts.mlp(config))
    return parts.decoder(config, [layer] * config.num_hidden_layers)


def mistral3(config: PretrainedConfig) -> DecoderSpec:
    kinds, kind = {"mistral": mistral, "ministral3": ministral3}, config.text_config.model_type
    if kind not in kinds:
        raise StartupError(f"model_type = {kind!r} in its text_config is not supported")
    return parts.text_model(kinds[kind])(config)
