"""Writes a tiny model as llama.cpp's converter would, with the gguf library's own names."""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from support.logits import all_logits, make_engine
from support.models import random_ids

TYPES = gguf.GGMLQuantizationType
ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def converted(folder, config):
    """The metadata and the float32 tensors."""
    name = ARCHITECTURES.get(config.model_type, config.model_type)
    metadata = {f"{name}.{key}": getattr(config, own, None) for key, own in KEYS.items()}
    metadata |= {"general.architecture": name} | vocabulary_of(folder / "tokenizer.json")
    if name == "gpt2":
        metadata["gpt2.feed_forward_length"] = 4 * config.n_embd
    number = next(key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name)
    names, tensors = gguf.get_tensor_name_map(number, config.num_hidden_layers), {}
    for key, values in sorted(load_file(folder / "model.safetensors").items()):
        if name == "llama" and (found := re.search("([qk])_proj", key)):
            heads = config.num_attention_heads if found[1] == "q" else config.num_key_value_heads
            values = values.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        if name.startswith("gemma") and key.endswith("norm.weight"):
            values = values + 1
        if re.search(r"\.c_\w+\.weight", key):
            values = values.T
        key = re.sub(r"model\.(.*)block_sparse_moe.experts", r"\1feed_forward.experts", key)
        key = names.get_name(re.sub(r"experts\.\d", "experts", key), (".weight", ".bias"))
        tensors.setdefault(key, []).append(values)
    return metadata, {k: torch.stack(v).squeeze(0).numpy() for k, v in tensors.items()}


def vocabulary_of(path):
    """As SentencePiece's, whose scores rank the merges."""
    model = json.loads(path.read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    kinds = {"<unk>": 2, "<s>": 3, "</s>": 3}
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [-float(index) for index in range(len(tokens))],
        "tokenizer.ggml.token_type": [kinds.get(t, 6 if t[:3] == "<0x" else 1) for t in tokens],
    }


def write(path, metadata, tensors, **options):
    """A tensor is floats, or a type and its bytes. Metadata of None is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        kind, data = values if isinstance(values, tuple) else (None, values)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


# Where each type's block has its float16 factors.
FACTORS = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2]}
FACTORS |= {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "TQ1_0": [52], "TQ2_0": [64]}


def random_blocks(name, shape, seed=0):
    """Any bytes are a block, if its factors are finite. Its values come out near 0.1."""
    kind, random = TYPES[name], np.random.default_rng(seed)
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(np.prod(shape) // size, block_bytes), dtype=np.uint8)
    if name == "MXFP4":  # its one factor is a byte, an exponent
        blocks[:, 0] = random.integers(120, 124, len(blocks))
        return kind, blocks.reshape(*shape[:-1], -1)
    if name == "NVFP4":  # four bytes of e4m3
        blocks[:, :4] = random.integers(32, size=(len(blocks), 4))
        return kind, blocks.reshape(*shape[:-1], -1)

    def set_factors(scale):
        for at in FACTORS.get(name, [0]):
            factors = random.uniform(1, 4, (len(blocks), 1)) * random.choice(
                [-1, 1], (len(blocks), 1)
            )
            halves = (scale * factors).astype(np.float16)
            if name == "IQ1_M":  # the top nibbles of its last four pairs of bytes
                nibbles = halves.view(np.uint16) >> np.arange(0, 16, 4) & 15
                blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
            else:
                blocks[:, at : at + 2] = halves.view(np.uint8)

    set_factors(1)
    set_factors(0.1 / gguf.dequantize(blocks, kind).std())
    return kind, blocks.reshape(*shape[:-1], -1)


def assert_same_logits(path, model, **how):
    sequences = [random_ids(length, seed=length) for length in (60, 17)]
    runner = make_engine(path, kv_cache_tokens=512, threads=1, dtype="float32", **how).runner
    for ids, actual in zip(sequences, all_logits(runner, sequences, [7, 1, 30]), strict=True):
        np.testing.assert_allclose(actual, model(torch.tensor([ids])).logits[0], atol=5e-4)
