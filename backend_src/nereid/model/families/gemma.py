"""Gemma 2 and 3."""

from dataclasses import replace

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.families.llamas import LLAMA_NAMES, QUERY_KEY_NORMS, like_llama
from nereid.model.spec import DecoderSpec, LayerSpec

GEMMA2_NAMES = replace(
    LLAMA_NAMES,
    mlp_norm="pre_feedforward_layernorm",
    post_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)
GEMMA3_NAMES = replace(GEMMA2_NAMES, query_key_norms=QUERY_KEY_NORMS)
MULTIMODAL_NAMES = replace(
    GEMMA3_NAMES,
    wrapper=r"language_model\.(model\.)?",
    foreign=r"(vision_tower|multi_modal_projector)\.",
)


def gemma2(config: PretrainedConfig) -> DecoderSpec:
    return replace(
        _gemma(config), attention_softcap=parts.positive(config, "attn_logit_softcapping")
    )


def gemma3_text(config: PretrainedConfig) -> DecoderSpec:
    parts.require(config, attn_logit_softcapping=None)  # which transformers would ignore
    # A config need have no rope for a kind of layer that it lacks.
    first, last = min(config.layer_types), max(config.layer_types)
    spec = replace(_gemma(config, first), names=GEMMA3_NAMES)
    local, length = parts.rope(config, spec.head_dim, last)
    layers = (
        replace(layer, is_local=slides)
        for layer, slides in zip(spec.layers, parts.sliding_layers(config), strict=True)
    )
    length = min(length, spec.context_length)
    return replace(spec, layers=tuple(layers), local_rope=local, context_length=length)


def gemma3(config: PretrainedConfig) -> DecoderSpec:
    """The text model of a checkpoint that also reads images."""
    parts.require(config.text_config, final_logit_softcapping=None)  # likewise ignored here
    spec = gemma3_text(config.text_config)
    return replace(spec, names=MULTIMODAL_NAMES, tied_head=config.tie_word_embeddings)


def _gemma(config: PretrainedConfig, layer_type: str | None = None) -> DecoderSpec:
    parts.require(config, use_bidirectional_attention=False)
    sliding = parts.sliding_layers(config)
    spec = replace(
        like_llama(config, config.hidden_activation, layer_type),
        names=GEMMA2_NAMES,
        layers=(LayerSpec(config.query_pre_attn_scalar**-0.5),) * config.num_hidden_layers,
        embedding_scale=config.hidden_size**0.5,
        norm_offset=1,
        logit_softcap=parts.positive(config, "final_logit_softcapping"),
    )
    return parts.with_windows(spec, config, sliding)
