"""Logits against transformers, through the paged, chunked and batched path."""

import numpy as np
import pytest
import torch
import transformers

from nereid import LLM
from support.logits import all_logits, make_engine
from support.models import DISTILGPT2, greedy, random_ids, save_tiny


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


ORIGINAL = {"original_max_position_embeddings": 128}
WINDOWS = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
FAMILIES = {
    "llama": ("llama", {}),
    "llama, tied and biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 20},
    ),
    "llama, sharded": ("llama", {"shard": "40KB"}),
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "llama3 rope": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    ),
    "yarn rope": ("llama", rope("yarn", factor=2.0, **ORIGINAL)),
    "dynamic rope": ("llama", rope("dynamic", factor=2.0)),
    "longrope": (
        "llama",
        rope("longrope", factor=2.0, short_factor=[1.5] * 6, long_factor=[3.0] * 6, **ORIGINAL),
    ),
    "mistral": ("mistral", {"sliding_window": 17}),
    "mistral, no window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2, windows": ("qwen2", WINDOWS),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3, windows": ("qwen3", {"head_dim": 16, "attention_bias": True, **WINDOWS}),
    "gpt2": ("gpt2", {}),
    "gpt2, scaled by layer": (
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu", "n_inner": 50},
    ),
}
SEQUENCES = [random_ids(length, seed=length) for length in (100, 33, 16, 1)]


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(name, tmp_path):
    family, overrides = FAMILIES[name]
    model = save_tiny(tmp_path, family, **overrides)
    expected = [model(torch.tensor([ids])).logits[0].numpy() for ids in SEQUENCES]
    for how in ({"kernels": "reference"}, {}, {"shapes": "static", "warmup_seconds": 0}):
        runner = make_engine(tmp_path, kv_cache_tokens=512, **how).runner
        actual = all_logits(runner, SEQUENCES, chunks=[7, 1, 30])
        np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=2e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["mistral", "qwen3", "gpt2"])
def test_logits_have_the_same_bits_however_they_are_batched(name, dtype, kernels, tmp_path):
    family, overrides = FAMILIES[name]
    save_tiny(tmp_path, family, **overrides)

    def logits(sequences, chunks, threads):
        engine = make_engine(
            tmp_path, dtype=dtype, kernels=kernels, threads=threads, kv_cache_tokens=512
        )
        return all_logits(engine.runner, sequences, chunks)[0]

    expected = logits(SEQUENCES[:1], [1], threads=1)
    assert np.isfinite(expected).all()
    assert np.array_equal(logits(SEQUENCES, [100], threads=2), expected)
    assert np.array_equal(logits(SEQUENCES, [7, 1, 30, 2], threads=3), expected)


def test_float16_runs_on_the_reference_ops_and_says_so(tiny, caplog):
    folder, model = tiny
    runner = make_engine(folder, dtype="float16", kv_cache_tokens=512).runner
    (actual,) = all_logits(runner, SEQUENCES[:1], [30])
    np.testing.assert_allclose(actual, model(torch.tensor(SEQUENCES[:1])).logits[0], atol=0.1)
    assert "reference ops" in caplog.text


def test_distilgpt2_continues_as_transformers_does():
    model = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    prompt = "The harbour master looked at the sky and"
    expected = greedy(model, tokenizer.encode(prompt), 24)
    reply = LLM(DISTILGPT2, kv_cache_tokens=256).generate(prompt, max_tokens=24)
    assert (reply.token_ids, reply.text) == (expected, tokenizer.decode(expected))
