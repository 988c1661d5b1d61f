"""Gaudi's optimum-habana pins transformers 4.55, which must give what the current version gives."""

import json
import pickle
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import huggingface_hub
import pytest
import transformers

from nereid.model.checkpoint import open_checkpoint
from nereid.model.differences import spec_differences
from nereid.text.tokenizer import Tokenizer
from nereid_client import Client
from support.models import PASSAGE, SMOL, greedy, save_tiny, sentencepiece_style_tokenizer, user
from support.server import running

pytestmark = pytest.mark.long

PINS = ["transformers==4.55.4", "tokenizers==0.21.4", "huggingface-hub==0.36.2"]
PINS += ["requests", "urllib3", "charset-normalizer"]

ORIGINAL = {"original_max_position_embeddings": 128}
LONG = {"short_factor": [1.5] * 6, "long_factor": [3.0] * 6, **ORIGINAL}
# No factor is the ratio of the two lengths, which 4.55 would take in its place.
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 3.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0},
    {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 3.0, "mscale": 1.0, "mscale_all_dim": 0.5, **ORIGINAL},
    {"rope_type": "longrope", "factor": 4.0, **LONG},
    {"rope_type": "longrope", **LONG},
]
WINDOWS = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "mistral": {"sliding_window": 17},
    "qwen2": WINDOWS,
    "qwen3": {"head_dim": 12, **WINDOWS},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "bloom": {},
    "gemma2": {"head_dim": 12},
    "gemma3_text": {"head_dim": 12},
    "gemma3": {"head_dim": 12},
    "mixtral": {"sliding_window": 17},
    "qwen3_moe": {"mlp_only_layers": [0], **WINDOWS},
    "deepseek_v2": {"q_lora_rank": None, "qk_rope_head_dim": 12},
    "deepseek_v3": {"qk_rope_head_dim": 12},
}

READ = """
import pickle, sys, transformers
from nereid.model.checkpoint import open_checkpoint
assert transformers.__version__.startswith("4.55.")
read = [(c.spec, c.dtype, c.eos_ids, c.tokenizer) for c in map(open_checkpoint, sys.argv[1:])]
pickle.dump(read, sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    """An environment, as Triton ignores PYTHONPATH. It borrows all but the pins from this one."""
    kept = Path(sys.prefix, PINS[0].replace("==", "-"))
    if not kept.exists():
        partial = kept.with_name(kept.name + ".partial")
        install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--upgrade"]
        subprocess.run([sys.executable, "-m", *install, "--target", partial, *PINS], check=True)
        partial.rename(kept)
    environment = tmp_path_factory.mktemp("old")
    venv.create(environment, symlinks=True)
    borrow = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    (next(environment.glob("lib/*/site-packages")) / "old.pth").write_text(f"{kept}\n{borrow}\n")
    return environment / "bin/python"


def read_by_both(old_python, folders):
    printed = subprocess.check_output([old_python, "-c", READ, *folders], timeout=300)
    for folder, (spec, dtype, eos_ids, tokenizer) in zip(
        folders, pickle.loads(printed), strict=True
    ):
        new = open_checkpoint(str(folder))
        assert (dtype, eos_ids) == (new.dtype, new.eos_ids), folder
        assert spec.context_length == new.spec.context_length, folder
        assert spec_differences(spec, new.spec) == [], folder
        yield tokenizer, new.tokenizer


def with_rope(config, rope):
    if "text_config" in config:
        return config | {"text_config": with_rope(config["text_config"], rope)}
    rope = {"rope_theta": 500.0, **rope}
    if config["model_type"] == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": 50.0}
        rope = {"full_attention": rope, "sliding_attention": local}
    return config | {"rope_parameters": rope}


def as_saved_by_4(config):
    config = dict(config)
    config["torch_dtype"] = config.pop("dtype", None)
    if "text_config" in config:
        config["text_config"] = as_saved_by_4(config["text_config"])
    if rope := dict(config.pop("rope_parameters", {})):
        if "full_attention" in rope:
            config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
            rope = dict(rope["full_attention"])
        config["rope_theta"], kind = rope.pop("rope_theta"), rope.pop("rope_type")
        config["rope_scaling"] = None if kind == "default" else {"type": kind, **rope}
    return config


def test_checkpoints_are_read_alike(old_python, tmp_path):
    folders = []
    for family, overrides in FAMILIES.items():
        save_tiny(tmp_path / family, family, **overrides)
        saved = json.loads((tmp_path / family / "config.json").read_text()) | {"dtype": "bfloat16"}
        configs = [with_rope(saved, rope) for rope in ROPES]
        configs = [saved] if family in ("gpt2", "bloom") else configs
        for index, config in enumerate([*configs, *map(as_saved_by_4, configs)]):
            folders.append(tmp_path / f"{family}-{index}")
            shutil.copytree(tmp_path / family, folders[-1], ignore=shutil.ignore_patterns("tok*"))
            (folders[-1] / "config.json").write_text(json.dumps(config))

    # Tokenizers: one that 4 saved, the same as 5 saves it, and one without a class of its own.
    smol = huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "merges.txt"])
    shutil.copytree(folders[0], tmp_path / "resaved")
    transformers.AutoTokenizer.from_pretrained(smol).save_pretrained(tmp_path / "resaved")
    folders += [SMOL, tmp_path / "resaved", tmp_path / "llama"]
    *_, one, two, three = read_by_both(old_python, folders)
    for old, new in (one, two, three):
        assert (old.special_tokens, old.chat_template) == (new.special_tokens, new.chat_template)
        for prompt in (PASSAGE + " 1234  naïve <|im_end|>", user("Is the sea salty?")):
            assert Tokenizer(old).encode(prompt) == Tokenizer(new).encode(prompt)


def test_triton_serves_under_the_old_version(old_python, tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, **ORIGINAL}
    model = save_tiny(tmp_path / "model", rope_parameters=rope)
    tokenizer, chat = sentencepiece_style_tokenizer(), user("is the sea salty")
    chat_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    main = "from nereid.cli.main import main; main()"
    command = [old_python, "-c", main, "serve", "--model", tmp_path / "model"]
    with running(tmp_path, command) as server, Client(server.url) as client:
        for prompt, ids in [("the sea", tokenizer.encode("the sea")), (chat, chat_ids)]:
            assert client.generate(prompt, max_tokens=24).token_ids == greedy(model, ids, 24)
        # transformers' own files are not mapped, but the tokenizers that it pins are.
        (engine,) = server.engines()
        assert any("transformers-4.55" in region.path for region in engine.memory_maps())
