"""Qwen3.5, Gemma 4 and gpt-oss as GGUF files, against transformers' models of the same weights."""

from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from nereid import StartupError
from nereid.model.checkpoint import open_checkpoint
from nereid.model.gguf.header import read_header
from nereid.model.gguf.tensors import list_tensors
from nereid.ops.quantized import as_floats
from support.gguf_conversions import convert, joined, state_of, tiled
from support.gguf_files import assert_same_logits, random_blocks, write
from support.models import save_tiny

QWEN = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32}
GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 20,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": 323,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
}
MODELS = {
    "qwen35": ("qwen3_5_text", QWEN),
    "qwen35 narrow": ("qwen3_5_text", QWEN | {"linear_value_head_dim": 16}),
    "qwen35moe": (
        "qwen3_5_moe_text",
        QWEN | EXPERTS | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 24},
    ),
    "gemma4 shared": (
        "gemma4_text",
        GEMMA
        | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True},
    ),
    "gemma4 experts": (
        "gemma4_text",
        GEMMA
        | EXPERTS
        | {"enable_moe_block": True, "top_k_experts": 2}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt-oss": (
        "gpt_oss",
        {"hidden_size": 64, "intermediate_size": 32, "head_dim": 16, "sliding_window": 20}
        | {"num_local_experts": 4, "num_experts_per_tok": 2}
        | {"swiglu_limit": 7.0},  # a file cannot give another
    ),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Gives a model's folder, and transformers' model of it."""

    @cache
    def save(name):
        folder, (family, overrides) = tmp_path_factory.mktemp("original"), MODELS[name]
        model = save_tiny(folder, family, **overrides)
        for key, buffer in model.named_buffers():
            if key.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
        return folder, model

    return save


def parts_of(folder, model):
    return convert(folder, model.config, state_of(model))


def tensors_in(path):
    header = read_header(Path(path).name, Path(path).with_name)
    return {stored.key: stored for stored in list_tensors(header)}


@pytest.mark.parametrize("join", [dict, joined])
@pytest.mark.parametrize("name", [name for name in MODELS if "narrow" not in name])
def test_logits_match_the_model_that_was_converted(name, join, original, tmp_path):
    metadata, tensors = parts_of(*original(name))
    assert_same_logits(write(tmp_path / "m.gguf", metadata, join(tensors)), original(name)[1])


def test_mtp_layers_get_their_published_names_and_values(original, tmp_path):
    folder, model = original("qwen35")
    state = state_of(model)
    state |= {
        key.replace("model.layers.1", "mtp.layers.0"): torch.randn_like(values)
        for key, values in state.items()
        if ".layers.1." in key
    }
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        state[f"mtp.{norm}.weight"] = torch.randn(64)
    state["mtp.fc.weight"] = torch.randn(64, 128)
    path = write(tmp_path / "m.gguf", *convert(folder, model.config, state))
    torch.testing.assert_close({k: v.read() for k, v in tensors_in(path).items()}, dict(state))
    assert_same_logits(path, model)


@pytest.mark.parametrize("name", ["qwen35", "qwen35 narrow"])
def test_reordered_value_heads_stay_packed_unless_they_share_a_scale(name, original, tmp_path):
    (metadata, tensors), config = parts_of(*original(name)), original(name)[1].config
    for module in ("attn_gate", "ssm_out"):
        key = f"blk.0.{module}.weight"
        tensors[key] = random_blocks("Q5_1", tensors[key].shape)
    found = tensors_in(write(tmp_path / "m.gguf", metadata, tensors))
    for module, own, axis in [("attn_gate", "in_proj_z", 0), ("ssm_out", "out_proj", 1)]:
        kind, blocks = tensors[f"blk.0.{module}.weight"]
        stored = found[f"model.layers.0.linear_attn.{own}.weight"]
        assert tiled(stored.read(), config, axis).equal(torch.tensor(gguf.dequantize(blocks, kind)))
        part = slice(5, 50), slice(32, 64)
        block = stored.read_packed(*part)
        assert as_floats(block).equal(stored.read()[part])
        is_packed = (name, own) != ("qwen35 narrow", "out_proj")
        assert bool(stored.format) == (not torch.is_tensor(block)) == is_packed


def test_keys_and_values_of_layers_that_share_a_cache_are_ignored(original, tmp_path):
    metadata, tensors = parts_of(*original("gemma4 shared"))
    for module in ("attn_k", "attn_v", "attn_k_norm"):
        tensors[f"blk.2.{module}.weight"] = -tensors[f"blk.0.{module}.weight"]
    assert_same_logits(write(tmp_path / "m.gguf", metadata, tensors), original("gemma4 shared")[1])


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("qwen35", {"ssm.group_count": 4}, {}, "6 value heads cannot share 4 key heads"),
        ("qwen35", {"ssm.state_size": 8}, {}, r"has shape \[256, .*implies 224 rows"),
        ("qwen35", {"attention.recurrent_layers": [True]}, {}, "1 values for 3 layers"),
        ("qwen35", {}, {"blk.0.ssm_d": np.ones(6, np.float32)}, "holds blk.0.ssm_d"),
        ("gemma4 shared", {"feed_forward_length": [72, 72, 72, 80]}, {}, "feed_forward_length"),
        ("gemma4 shared", {"attention.head_count_kv": [2, 2, 1, 2]}, {}, "head_count_kv"),
        ("gemma4 shared", {"attention.sliding_window_pattern": 3}, {}, "last layer has a sliding"),
        ("gemma4 shared", {"rope.dimension_count_swa": 8}, {}, "dimension_count_swa = 8"),
        ("gemma4 shared", {}, {"rope_freqs.weight": np.full(16, 2, np.float32)}, "rope_freqs do"),
        ("gpt-oss", {"rope.freq_base_swa": 10.0}, {}, "freq_base_swa = 10"),
    ],
)
def test_what_would_change_results_is_refused(name, keys, tensors, message, original, tmp_path):
    metadata, usual = parts_of(*original(name))
    metadata |= {f"{metadata['general.architecture']}.{key}": v for key, v in keys.items()}
    with pytest.raises(StartupError, match=message):
        open_checkpoint(write(tmp_path / "m.gguf", metadata, usual | tensors))
