"""GGUF files against the gguf library, and against transformers' models of the same weights."""

import json
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file

from nereid import LLM, StartupError
from nereid.model.checkpoint import open_checkpoint, open_weights
from nereid.model.files import list_file_tensors
from nereid.ops.quantized import as_floats
from nereid.text.tokenizer import Tokenizer
from support.gguf_files import TYPES, assert_same_logits, converted, random_blocks, write
from support.models import (
    PASSAGE,
    TEMPLATE,
    greedy,
    save_tiny,
    sentencepiece_style_tokenizer,
    user,
)

TEXTS = [
    PASSAGE,
    " two  spaces\n\n\tand 12345 I'M it's",
    "naïve 日本語 🙂",
    "a</s>b <|im_end|>c",
    "",
]
QUANTIZED = [
    *("Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "IQ4_NL", "MXFP4"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"),
    *("TQ2_0", "TQ1_0", "NVFP4"),
]
ORIGINAL = {"original_max_position_embeddings": 64}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 20}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


# The family, its config, and the metadata that says the same.
MODELS = {
    "llama": (
        "llama",
        {"attention_bias": True, **rope("default", rope_theta=500.0)},
        {"rope.freq_base": 500.0},
    ),
    "linear rope": ("llama", rope("linear", factor=4.0), LINEAR),
    "yarn": (
        "llama",
        rope("yarn", factor=4.0, **ORIGINAL),
        LINEAR | {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 64},
    ),
    "rope_freqs": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
        {},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, **rope("default")}, {}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}, {}),
    "qwen3": ("qwen3", {"head_dim": 16}, {}),
    "qwen3moe": (
        "qwen3_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "norm_topk_prob": True,
        },
        {},
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0}, {}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "num_hidden_layers": 6,
            "sliding_window_pattern": 6,
            "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        },
        LINEAR,
    ),
    "gpt2": ("gpt2", {}, {}),
}


@pytest.fixture
def parts(tiny):
    return converted(tiny[0], tiny[1].config)


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_the_model_that_was_converted(name, tmp_path):
    family, overrides, keys = MODELS[name]
    model = save_tiny(tmp_path, family, **overrides)
    metadata, tensors = converted(tmp_path, model.config)
    metadata |= {f"{metadata['general.architecture']}.{k}": v for k, v in keys.items()}
    if name == "rope_freqs":
        plain = 10000 ** -(torch.arange(0, 12, 2) / 12)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy()
    assert_same_logits(write(tmp_path / "m.gguf", metadata, tensors), model)


@pytest.mark.parametrize("has_vision", [True, False])
def test_ollamas_gemma3_has_the_logits_and_ids_of_the_original(has_vision, tmp_path):
    scaling = {"rope_scaling": {"rope_type": "linear", "factor": 8.0} if has_vision else None}
    model = save_tiny(tmp_path, "gemma3_text", **MODELS["gemma3"][1] | scaling)
    metadata, tensors = converted(tmp_path, model.config)
    metadata["gemma3.attention.layer_norm_rms_epsilon"] = None
    metadata |= {"tokenizer.ggml.add_padding_token": False, "tokenizer.ggml.eos_token_ids": [2, 9]}
    if has_vision:
        metadata |= {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 1}
        tensors["v.blk.0.attn_q.weight"] = random_blocks("IQ4_XS", (2, 256))
        tensors["mm.mm_soft_emb_norm.weight"] = np.ones(8, np.float32)
    else:
        metadata |= {"gemma3.rope.global.freq_base": 1e6, "gemma3.rope.local.freq_base": 1e4}
        metadata["gemma3.final_logit_softcapping"] = 30.0
    path = write(tmp_path / "m.gguf", metadata, tensors)
    assert_same_logits(path, model)
    checkpoint, tokens = open_checkpoint(path), metadata["tokenizer.ggml.tokens"]
    assert [tokens[i] for i in Tokenizer(checkpoint.tokenizer).encode("a")] == ["<s>", "a"]
    assert checkpoint.eos_ids == {2, 9}


@pytest.mark.parametrize("kind", ["F16", "BF16", *QUANTIZED])
def test_any_part_of_a_tensor_is_what_the_library_dequantizes(kind, parts, tmp_path):
    if kind in QUANTIZED:
        stored = random_blocks(kind, (48, 512))
    else:
        stored = TYPES[kind], gguf.quantize(torch.randn(48, 512).numpy(), TYPES[kind])
    tensors = parts[1] | {"blk.0.attn_q.weight": stored, "blk.0.attn_v.weight": stored}
    weights = open_checkpoint(write(tmp_path / "m.gguf", parts[0], tensors)).weights
    plain = torch.tensor(gguf.dequantize(stored[1], stored[0]))
    unpermuted = plain.view(4, 6, 2, 512).transpose(1, 2).flatten(0, 2)
    columns = slice(256, 512) if kind.startswith("TQ") else slice(96, 320)
    for module, expected in {"q_proj": unpermuted, "v_proj": plain}.items():
        own = weights.claim(f"layers.0.self_attn.{module}.weight", 48, 512)
        for part in [(), (slice(16, 32),), (slice(5, 29), columns)]:
            block = own.read_packed(*part)
            assert as_floats(block).float().equal(expected[part])
            assert own.read(*part).float().equal(expected[part])
            if kind in QUANTIZED:
                top = 2 ** (own.format.bits - 1)
                assert block.format == own.format_of(
                    range(512)[(*part, slice(None), slice(None))[1]]
                )
                assert -top <= int(block.codes.min()) <= int(block.codes.max()) < top
                exact = block.factors if block.format.steps else block.scales
                assert exact.to(getattr(torch, block.format.scale_type)).float().equal(exact)
    if kind in QUANTIZED:
        with pytest.raises(StartupError, match="cannot be cut inside"):
            own.read_packed(slice(0, 16), slice(8, 64))


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_a_mix_of_quantized_types_gives_the_dequantized_logits(kernels, tmp_path, caplog):
    model = save_tiny(tmp_path / "a", hidden_size=256, intermediate_size=256, num_hidden_layers=3)
    metadata, tensors = converted(tmp_path / "a", model.config)
    for index, name in enumerate(name for name, values in tensors.items() if values.ndim == 2):
        tensors[name] = random_blocks(
            QUANTIZED[-index % len(QUANTIZED)], tensors[name].shape, index
        )
    path = write(tmp_path / "m.gguf", metadata, tensors)
    model.load_state_dict(
        {each.key: each.read() for each in open_checkpoint(path).weights.unclaimed()}
    )
    assert_same_logits(path, model, kernels=kernels)
    assert "IQ2_XS is widened without loss to 4-bit codes" in caplog.text
    assert "IQ4_XS" not in caplog.text


def test_sentencepiece_gives_the_same_ids_text_and_chat(parts, tmp_path):
    path = write(tmp_path / "m.gguf", parts[0] | {"tokenizer.chat_template": TEMPLATE}, parts[1])
    ours, theirs = Tokenizer(open_checkpoint(path).tokenizer), sentencepiece_style_tokenizer()
    for text in TEXTS:
        assert ours.encode(text) == (ids := theirs.encode(text))
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    chat = theirs.apply_chat_template(user("the tin"), add_generation_prompt=True)
    assert ours.encode(user("the tin")) == chat["input_ids"]


def test_byte_level_gives_the_same_ids_and_finds_the_ends_of_turns(parts, smol_tokenizer, tmp_path):
    model = json.loads(smol_tokenizer.backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    keys = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [
            3 if i in smol_tokenizer.added_tokens_decoder else 1 for i in range(len(tokens))
        ],
        "merges": [" ".join(merge) for merge in model["merges"]],
        "eos_token_id": 0,
        "eot_token_id": 7,
    }
    metadata = parts[0] | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    checkpoint = open_checkpoint(write(tmp_path / "m.gguf", metadata, parts[1]))
    ours = Tokenizer(checkpoint.tokenizer)
    for text in TEXTS:
        assert ours.encode(text) == (ids := smol_tokenizer.encode(text))
        assert ours.decode(ids) == text.replace("<|im_end|>", "")
    assert checkpoint.eos_ids == {0, 7, tokens.index("<|im_end|>")}


def test_splits_load_from_disk_and_from_the_hub(parts, tiny, tmp_path, monkeypatch):
    write(tmp_path / "m.gguf", *parts, split_max_tensors=8)
    first, second, _ = sorted(tmp_path.glob("*.gguf"))
    assert_same_logits(second, tiny[1])

    def download(repository, file, revision):
        assert (repository, Path(file).parent.name, revision) == ("org/repo", "f32", "v2")
        return tmp_path / Path(file).name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    remote = open_checkpoint(f"org/repo/f32/{first.name}", "v2")
    assert remote.weights.parameter_count == tiny[1].num_parameters()
    second.unlink()
    with pytest.raises(StartupError, match=f"{second.name} is missing"):
        open_checkpoint(str(first))
    with pytest.raises(StartupError, match=r"m\.gguf is split 1 of 3"):
        open_checkpoint(str(first.rename(tmp_path / "m.gguf")))


def test_a_download_that_fails_without_a_message_is_named_by_its_type(monkeypatch):
    def download(*_, **__):
        raise TimeoutError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(StartupError, match=r"hub did not provide it.*\(TimeoutError\)$"):
        open_checkpoint("org/repo/m.gguf")


def test_a_file_can_replace_a_folders_weights(parts, tiny, tmp_path):
    save_tiny(tmp_path / "other", shard="40KB")
    parts[1]["output.weight"] *= -1
    path = write(tmp_path / "m.gguf", *parts)
    head = open_weights(path, open_checkpoint(str(tiny[0]))).take("lm_head.weight", 323, 48)
    assert head.equal(-tiny[1].lm_head.weight)
    reply = LLM(path, weights=str(tmp_path / "other")).generate([4, 5], max_tokens=5)
    assert reply.token_ids == greedy(tiny[1], [4, 5], 5)


def test_a_file_can_be_the_draft_model(parts, tiny, tmp_path):
    path = write(tmp_path / "m.gguf", *parts)
    llm = LLM(str(tiny[0]), draft_model=path, speculation="draft")
    reply = llm.generate([4, 5], max_tokens=20, ignore_eos=True)
    assert reply.token_ids == greedy(tiny[1], [4, 5], 20, eos_token_id=None)
    assert reply.details.num_accepted_tokens == reply.details.num_drafted_tokens > 10
    with pytest.raises(StartupError, match=r"cannot load draft model .*gone\.gguf is missing"):
        LLM(str(tiny[0]), draft_model=str(tmp_path / "gone.gguf"))


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not one of llama"),
        ({"general.type": "adapter"}, {}, "general.type = 'adapter'"),
        ({"llama.block_count": None}, {}, "no llama.block_count"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "head_count_kv is not one number"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "llama.attention.clamp_kqv = 8.0"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ({"llama.rope.dimension_count": 6}, {}, "llama.rope.dimension_count = 6"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope'"),
        ({"llama.block_count": 3}, {}, "has no tensor layers.2"),
        ({"llama.feed_forward_length": 70}, {}, r"has shape \[72, 48\]"),
        ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer 't5'"),
        ({"tokenizer.ggml.model": "gpt2"}, {}, "no tokenizer.ggml.pre"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}, {}, "pre-tokenizer 'new'"),
        ({"tokenizer.ggml.remove_extra_whitespaces": True}, {}, "remove_extra_whitespaces"),
        ({}, {"output.weight": np.zeros((2, 256), np.int32)}, "output.weight .* is I32"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "holds blk.0.attn_sinks"),
    ],
)
def test_what_would_change_results_is_refused_by_name(parts, tmp_path, metadata, tensors, message):
    path = write(tmp_path / "m.gguf", parts[0] | metadata, parts[1] | tensors)
    with pytest.raises(StartupError, match=message) as refusal:
        LLM(path)
    assert "m.gguf" in str(refusal.value)


@pytest.mark.parametrize("size", [0, 3, 30, 2000, 6000, -40])
def test_a_truncated_file_is_named(parts, tmp_path, size):
    path = Path(write(tmp_path / "m.gguf", *parts))
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(StartupError, match=r"m\.gguf is damaged, incomplete"):
        open_checkpoint(str(path))


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_reading_in_blocks_leaves_nothing_resident(suffix, parts, tmp_path):
    values, path = torch.ones(4096, 4096), tmp_path / f"m.{suffix}"
    if suffix == "gguf":
        write(path, parts[0], parts[1] | {"output.weight": values.numpy()})
        stored = open_checkpoint(str(path)).weights.claim("lm_head.weight", 4096, 4096)
    else:
        save_file({"values": values}, path)
        (stored,) = list_file_tensors(path)
    before = psutil.Process().memory_info().rss
    for start in range(0, 4096, 256):
        assert stored.read(slice(start, start + 256)).sum() == 1 << 20
        assert stored.read(slice(start, start + 256), slice(7, 71)).sum() == 1 << 14
    assert psutil.Process().memory_info().rss - before < values.nbytes / 2
    path.write_bytes(b"another")
    with pytest.raises(StartupError, match=f"{path.name} changed while"):
        stored.read(slice(0, 16))
