"""Qwen 2, 3 and 3-VL, and the hybrids of delta nets and attention: Qwen3-Next and Qwen3.5."""

from collections.abc import Sequence
from dataclasses import replace

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.layers.attention import AttentionSpec
from nereid.model.layers.base import SublayerSpec
from nereid.model.layers.delta_net import DeltaNetSpec
from nereid.model.layers.experts import ExpertsSpec
from nereid.model.layers.mlp import MlpSpec
from nereid.model.spec import DecoderSpec, MtpSpec, NormSpec
from nereid.ops.interface import Routing


def qwen2(config: PretrainedConfig) -> DecoderSpec:
    attention = replace(parts.attention(config), qkv_bias=True, out_bias=False)
    mixers, mlp = parts.some_sliding(config, attention), parts.mlp(config)
    return parts.decoder(config, [parts.layer(mixer, mlp) for mixer in mixers])


def qwen3(config: PretrainedConfig) -> DecoderSpec:
    mixers, mlp = parts.some_sliding(config, _normed_attention(config)), parts.mlp(config)
    return parts.decoder(config, [parts.layer(mixer, mlp) for mixer in mixers])


def qwen3_moe(config: PretrainedConfig) -> DecoderSpec:
    mixer = parts.sliding(config, _normed_attention(config))
    return parts.decoder(config, [parts.layer(mixer, each) for each in _some_sparse(config, 0)])


def qwen3_vl(config: PretrainedConfig) -> DecoderSpec:
    return _all_attending(config, [parts.mlp(config)] * config.num_hidden_layers)


def qwen3_vl_moe(config: PretrainedConfig) -> DecoderSpec:
    feed_forwards = [
        replace(each, fused_transposed=True) if isinstance(each, ExpertsSpec) else each
        for each in _some_sparse(config, 0, normalized=True)
    ]
    return _all_attending(config, feed_forwards)


def _normed_attention(config: PretrainedConfig) -> AttentionSpec:
    return replace(parts.attention(config), query_key_norms=parts.QUERY_KEY_NORMS)


def _all_attending(config: PretrainedConfig, feed_forwards: Sequence[SublayerSpec]) -> DecoderSpec:
    mixer = _normed_attention(config)
    return parts.decoder(config, [parts.layer(mixer, each) for each in feed_forwards])


def qwen3_next(config: PretrainedConfig) -> DecoderSpec:
    feed_forwards = _some_sparse(config, config.shared_expert_intermediate_size)
    return _hybrid(config, feed_forwards, by_key_head=True)


def qwen3_5(config: PretrainedConfig) -> DecoderSpec:
    return _hybrid(config, [parts.mlp(config)] * config.num_hidden_layers, by_key_head=False)


def qwen3_5_moe(config: PretrainedConfig) -> DecoderSpec:
    experts = _experts(config, True, config.shared_expert_intermediate_size)
    return _hybrid(config, [experts] * config.num_hidden_layers, by_key_head=False)


def _hybrid(
    config: PretrainedConfig, feed_forwards: Sequence[SublayerSpec], by_key_head: bool
) -> DecoderSpec:
    parts.require(config, hidden_act="silu")
    parts.require_multiple(config, "linear_num_value_heads", "linear_num_key_heads")
    attention = replace(
        parts.attention(config, partial_rope=True),
        query_key_norms=parts.QUERY_KEY_NORMS,
        output_gate=True,
    )
    delta_net = DeltaNetSpec(
        module="linear_attn",
        heads=config.linear_num_value_heads,
        key_heads=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        by_key_head=by_key_head,
    )
    mixers = parts.by_layer_type(config, linear_attention=delta_net, full_attention=attention)
    layers = [parts.layer(*pair) for pair in zip(mixers, feed_forwards, strict=True)]
    mtp = MtpSpec(
        at="mtp.",
        layer=parts.layer(attention, feed_forwards[-1]),
        layer_at="layers.0.",
        embedding_norm="pre_fc_norm_embedding",
        hidden_norm="pre_fc_norm_hidden",
        projection="fc",
        final_norm="norm",
    )
    return replace(parts.decoder(config, layers, NormSpec(config.rms_norm_eps, offset=1)), mtp=mtp)


def _some_sparse(
    config: PretrainedConfig, shared_size: int, normalized: bool = False
) -> list[SublayerSpec]:
    count, step, mlp = config.num_hidden_layers, config.decoder_sparse_step, parts.mlp(config)
    sparse = set(range(step - 1, count, step)) - set(config.mlp_only_layers)
    if not (sparse and config.num_experts):
        return [mlp] * count
    experts = _experts(config, normalized or config.norm_topk_prob, shared_size)
    return [experts if index in sparse else mlp for index in range(count)]


def _experts(config: PretrainedConfig, normalized: bool, shared_size: int) -> ExpertsSpec:
    activation = parts.activation(config.hidden_act)
    routing = Routing(config.num_experts_per_tok, normalized=normalized)
    experts = ExpertsSpec(config.num_experts, config.moe_intermediate_size, routing, activation)
    if not shared_size:
        return experts
    shared = MlpSpec(shared_size, activation, at="mlp.shared_expert.")
    return replace(experts, shared=shared, shared_gate="shared_expert_gate")
