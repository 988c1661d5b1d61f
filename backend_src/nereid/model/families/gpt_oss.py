"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from dataclasses import replace

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.layers.experts import ExpertsSpec
from nereid.model.spec import DecoderSpec
from nereid.ops.interface import ClampedSwiglu, Routing


def gpt_oss(config: PretrainedConfig) -> DecoderSpec:
    attention = replace(parts.attention(config), sinks="self_attn.sinks")
    # Older transformers has both as constants.
    alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    experts = ExpertsSpec(
        config.num_local_experts,
        config.intermediate_size,
        Routing(config.num_experts_per_tok),
        ClampedSwiglu(float(alpha), float(limit)),
        biased=True,
        router="router",
        fused_by_column=True,
    )
    mixers = parts.some_sliding(config, attention)
    return parts.decoder(config, [parts.layer(mixer, experts) for mixer in mixers])
