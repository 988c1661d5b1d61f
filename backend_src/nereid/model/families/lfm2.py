"""LFM2: short convolutions in most layers, and attention in the rest."""

from dataclasses import replace

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.layers.block import BlockSpec, LayerSpec
from nereid.model.layers.mlp import MlpSpec
from nereid.model.layers.short_convolution import ShortConvolutionSpec
from nereid.model.spec import DecoderSpec, NormSpec, TensorNames


def lfm2(config: PretrainedConfig) -> DecoderSpec:
    attention = replace(
        parts.attention(config),
        out="self_attn.out_proj",
        query_key_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    )
    convolution = ShortConvolutionSpec(config.hidden_size, config.conv_L_cache, config.conv_bias)
    mlp = MlpSpec(_mlp_size(config), "silu", at="feed_forward.", modules=("w1", "w3", "w2"))
    layers = [
        LayerSpec((BlockSpec("operator_norm", mixer), BlockSpec("ffn_norm", mlp)))
        for mixer in parts.by_layer_type(config, conv=convolution, full_attention=attention)
    ]
    spec = parts.decoder(config, layers, NormSpec(config.norm_eps))
    return replace(spec, names=TensorNames(final_norm="embedding_norm"))


def _mlp_size(config: PretrainedConfig) -> int:
    size: int = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = 2 * size // 3
        if config.block_ffn_dim_multiplier is not None:
            size = int(config.block_ffn_dim_multiplier * size)
            size += -size % config.block_multiple_of
    return size
