"""Replacing a loaded model's weights in place."""

import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nereid import LLM, InvalidRequest, StartupError
from nereid.engine.runners.factory import make_runner
from standins.streamed import install
from support.gguf_files import converted, random_blocks, write
from support.loading import load, opened, write_rules
from support.logits import all_logits
from support.models import edit_json, random_ids, save_tiny

SMALL = {"max_batch_size": 1, "max_prefill_tokens": 16, "prompt_bucket": 16, "max_buckets": 1}
BOTH = {"modules": "*", "prefill_device": "main", "decode_device": "cpu"}
NORM = "model.norm.weight"


def served(model, **settings):
    """What is loaded, and a function that gives logits through one runner."""
    loaded = load(model, **SMALL | settings)
    runner = make_runner(opened(**SMALL | settings), loaded.network, loaded.pool)
    return loaded, lambda: all_logits(runner, [random_ids(9)], [8, 1])[0]


def trained(model, folder):
    for values in model.state_dict().values():
        values += 0.1 * torch.randn_like(values)
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize(
    ("family", "overrides", "settings"),
    [
        ("gpt2", {}, {"quantize": "int4"}),
        ("gemma3", {}, {"dtype": "bfloat16"}),
        ("mixtral", {}, {"quantize": "int8", "kernels": "reference"}),
        ("deepseek_v3", {"attention_bias": True}, {"device": "cuda", "rules": BOTH}),
        ("opt", {"word_embed_proj_dim": 48, "ffn_dim": 64}, {"quantize": "int8"}),
    ],
)
def test_logits_equal_a_fresh_loads(family, overrides, settings, as_dict, tmp_path, monkeypatch):
    if "rules" in settings:
        install(monkeypatch, "cuda")
        settings = settings | {"rules": write_rules(tmp_path, settings["rules"])}
    model = save_tiny(tmp_path / "old", family, **overrides)
    loaded, logits = served(tmp_path / "old", **settings)
    before, new = logits(), trained(model, tmp_path / "new")
    writes = loaded.plan_update(model.state_dict() if as_dict else new)
    assert np.array_equal(logits(), before)
    assert len(list(writes)) > 8
    assert np.array_equal(logits(), served(new, **settings)[1]())
    assert not np.allclose(logits(), before, atol=0.1)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    save_tiny(folder, tie_word_embeddings=True)
    return folder, *served(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, r"has no tensor norm\.weight"),
        ({"extra.weight": torch.ones(1)}, r"holds extra\.weight"),
        ({NORM: torch.ones(47)}, r"model\.norm\.weight in .* has shape \[47\]"),
        ({NORM: torch.ones(48).int()}, r"model\.norm\.weight in .*torch\.int32"),
        ({NORM: torch.full((48,), torch.nan)}, "norm.* holds NaN"),
        ({"lm_head.weight": torch.ones(323, 48)}, "lm_head shares the embedding's table"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_changes(tied, tmp_path, changes, message):
    folder, loaded, logits = tied
    tensors = {k: -v for k, v in load_file(folder / "model.safetensors").items()} | changes
    tensors, before = {k: v for k, v in tensors.items() if v is not None}, logits()
    save_file(tensors, tmp_path / "model.safetensors")
    for weights in (tensors, str(tmp_path)):
        with pytest.raises(InvalidRequest, match=message):
            loaded.plan_update(weights)
    assert np.array_equal(logits(), before)


@pytest.mark.parametrize("values", [[1.0] * 48, torch.ones(48, device="meta")])
def test_a_dict_must_hold_values(tied, values):
    with pytest.raises(InvalidRequest, match=r"norm\.weight'? in the dict"):
        tied[1].plan_update(load_file(tied[0] / "model.safetensors") | {NORM: values})


def test_a_truncated_file_or_another_architecture_is_refused(tied, tmp_path):
    folder, loaded = shutil.copytree(tied[0], tmp_path / "new"), tied[1]
    edit_json(folder / "config.json", use_cache=False, trainer="any")
    loaded.plan_update(str(folder))
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    for path in (folder, folder / "model.safetensors"):
        with pytest.raises(
            InvalidRequest, match=r"config\.json describes another .* in rope\.frequencies$"
        ):
            loaded.plan_update(str(path))
    with pytest.raises(StartupError, match=r"in rope\.frequencies$"):
        LLM(str(tied[0]), weights=str(folder))
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(InvalidRequest, match=r"model\.safetensors is damaged or incomplete"):
        loaded.plan_update(str(folder))


def test_the_config_of_transformers_modules_is_compared_with_the_one_that_was_loaded(tmp_path):
    save_tiny(tmp_path, "opt", word_embed_proj_dim=48, ffn_dim=64)
    loaded = load(tmp_path)
    edit_json(tmp_path / "config.json", activation_function="gelu", use_cache=False)
    with pytest.raises(InvalidRequest, match=r"differs in activation_function$"):
        loaded.plan_update(str(tmp_path))


def test_a_gguf_file_is_replaced_only_by_one_of_the_same_types(tmp_path):
    metadata, tensors = converted(tmp_path, save_tiny(tmp_path, hidden_size=64).config)

    def file(kind, seed):
        changed = tensors | {"output.weight": random_blocks(kind, (323, 64), seed)}
        return write(tmp_path / f"{seed}.gguf", metadata, changed)

    loaded, logits = served(file("Q4_0", 0))
    list(loaded.plan_update(new := file("Q4_0", 1)))
    assert np.array_equal(logits(), served(new)[1]())
    for other in (file("Q8_0", 2), str(tmp_path)):
        with pytest.raises(InvalidRequest, match="lm_head is stored in another format"):
            loaded.plan_update(other)
    tokens = metadata["tokenizer.ggml.tokens"]
    tokens[300], tokens[301] = tokens[301], tokens[300]
    with pytest.raises(InvalidRequest, match=r"differs in vocabulary$"):
        loaded.plan_update(file("Q4_0", 3))


@pytest.mark.parametrize("done", [0, 3])
def test_a_file_that_changes_after_the_check_is_noticed(tiny, tmp_path, done):
    path = shutil.copytree(tiny[0], tmp_path / "new") / "model.safetensors"
    writes, before = load(tiny[0]).plan_update(str(path)), path.stat()
    for _ in range(done):
        next(writes)
    path.write_bytes(path.read_bytes()[:-400] + bytes(400))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(StartupError, match=r"model\.safetensors changed while"):
        list(writes)
