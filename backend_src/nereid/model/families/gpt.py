"""GPT-2 and Bloom, which have LayerNorm, biases and no rope."""

from transformers import PretrainedConfig

from nereid.model.families import parts
from nereid.model.spec import DecoderSpec, LayerSpec, Names

GPT2_NAMES = Names(
    prefix="transformer.",
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    transposed=True,
    ignored=(".attn.bias", ".attn.masked_bias"),
)

BLOOM_NAMES = Names(
    prefix="transformer.",
    embedding="word_embeddings",
    embedding_norm="word_embeddings_layernorm",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attention.query_key_value",),
    attention_out="self_attention.dense",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.dense_h_to_4h",),
    mlp_out="mlp.dense_4h_to_h",
    qkv_by_head=True,
)
BLOOM_TRAINED_LENGTH = 2048


def gpt2(config: PretrainedConfig) -> DecoderSpec:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    return DecoderSpec(
        names=GPT2_NAMES,
        layers=tuple(
            LayerSpec(scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale)
            for index in range(config.n_layer)
        ),
        vocab_size=config.vocab_size,
        context_length=config.n_positions,
        learned_positions=config.n_positions,
        hidden_size=config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        mlp_size=config.n_inner or 4 * config.n_embd,
        activation=parts.activation(config.activation_function),
        gated_mlp=False,
        norm_eps=config.layer_norm_epsilon,
        centered_norm=True,
        rope=None,
        tied_head=config.tie_word_embeddings,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


def bloom(config: PretrainedConfig) -> DecoderSpec:
    parts.require(config, apply_residual_connection_post_layernorm=False)
    if config.pretraining_tp > 1:
        parts.require(config, slow_but_exact=False)  # transformers then leaves out two biases
    head_dim = config.hidden_size // config.n_head
    return DecoderSpec(
        names=BLOOM_NAMES,
        layers=(LayerSpec(head_dim**-0.5),) * config.n_layer,
        vocab_size=config.vocab_size,
        context_length=getattr(config, "seq_length", None) or BLOOM_TRAINED_LENGTH,
        hidden_size=config.hidden_size,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        mlp_size=4 * config.hidden_size,
        activation="gelu_tanh",
        gated_mlp=False,
        norm_eps=config.layer_norm_epsilon,
        centered_norm=True,
        rope=None,
        slopes=_alibi_slopes(config.n_head),
        tied_head=config.tie_word_embeddings,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
    )


def _alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for a power of two of the heads. The rest fall between its terms."""
    whole = 1 << heads.bit_length() - 1
    steps = [*range(1, whole + 1), *(index + 0.5 for index in range(heads - whole))]
    return tuple(2 ** (-8 * step / whole) for step in steps)
