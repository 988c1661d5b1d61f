"""GPT-2. The converter transposes its matrices to [outputs, inputs], and they stay so."""

from nereid.model.gguf.architectures.common import Architecture, Values
from nereid.model.gguf.header import Header, MetadataSection

NAMES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "blk.attn_norm": "transformer.h.{layer}.ln_1",
    "blk.attn_qkv": "transformer.h.{layer}.attn.c_attn",
    "blk.attn_output": "transformer.h.{layer}.attn.c_proj",
    "blk.ffn_norm": "transformer.h.{layer}.ln_2",
    "blk.ffn_up": "transformer.h.{layer}.mlp.c_fc",
    "blk.ffn_down": "transformer.h.{layer}.mlp.c_proj",
}


def _gpt2(keys: MetadataSection, header: Header) -> Values:
    return {
        "model_type": "gpt2",
        "n_layer": keys.number("block_count"),
        "n_positions": keys.number("context_length"),
        "n_embd": keys.number("embedding_length"),
        "n_inner": keys.number("feed_forward_length"),
        "n_head": keys.number("attention.head_count"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


GPT2 = Architecture(_gpt2, NAMES)
