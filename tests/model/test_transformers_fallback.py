"""Architectures that are no family: equal to transformers' eager model, or refused."""

import codecs
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.olmo2 import modeling_olmo2 as olmo2

from nereid import LLM, StartupError
from nereid.model.checkpoint import open_checkpoint
from nereid.settings import Settings
from nereid.training.distil import distil
from support.logits import all_logits, make_engine
from support.models import edit_json, greedy, random_ids, save_tiny

SEQUENCES = [random_ids(length, seed=length) for length in (70, 17, 1)]
WINDOW = {"sliding_window": 20}
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
QWEN |= {"shared_expert_intermediate_size": 24, "use_sliding_window": True, **WINDOW}
GEMMA3N = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 16, "laurel_rank": 4}
GEMMA3N |= {"vocab_size_per_layer_input": 323, "hidden_size_per_layer_input": 8, **WINDOW}
GEMMA3N |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA3N |= {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]}
ARCHITECTURES = {
    "gpt_neox": ("gpt_neox", {}),
    "gptj": ("gptj", {"rotary_dim": 8}),
    "opt, with narrower embeddings": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    "falcon": ("falcon", {}),
    "phi3": ("phi3", WINDOW),
    "qwen2_moe, with mixed windows": ("qwen2_moe", QWEN),
    "phimoe": ("phimoe", {"num_local_experts": 4, **WINDOW}),
    "experts in one tensor": ("qwen2_moe", QWEN | {"published": False}),
    "soft-capping": ("vaultgemma", {"attn_logit_softcapping": 1.0, "head_dim": 16, **WINDOW}),
    "several streams of states, and shared keys": ("gemma3n_text", GEMMA3N),
    "narrower values": (
        "minicpm3",
        {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 8},
    ),
}
REMOTE_CODE = """
from pathlib import Path
from transformers import Olmo2Config, Olmo2ForCausalLM

Path({mark!r}).touch()

class OwnConfig(Olmo2Config):
    model_type = "own"

class OwnModel(Olmo2ForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("olmo")
    return folder, save_tiny(folder, "olmo2")


@pytest.fixture
def folder(olmo, tmp_path):
    return shutil.copytree(olmo[0], tmp_path / "model")


def assert_same_logits(folder, model, atol=2e-4, **how):
    runner = make_engine(folder, kv_cache_tokens=512, threads=1, **how).runner
    for ids, actual in zip(SEQUENCES, all_logits(runner, SEQUENCES, [7, 1, 30]), strict=True):
        np.testing.assert_allclose(actual, model(torch.tensor([ids])).logits[0], atol=atol)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_match_transformers(name, tmp_path):
    architecture, overrides = ARCHITECTURES[name]
    model = save_tiny(tmp_path, architecture, pad_token_id=0, **overrides)
    for kernels in ("reference", "auto"):
        assert_same_logits(tmp_path, model, kernels=kernels)


@pytest.mark.parametrize("shapes", ["dynamic", "static"])
def test_trees_and_beams_give_transformers_tokens(shapes, tmp_path):
    model, prompt = save_tiny(tmp_path, "qwen2_moe", **QWEN), random_ids(30)
    llm = LLM(str(tmp_path), kv_cache_tokens=1024, threads=1, shapes=shapes)
    reply = llm.generate(prompt, max_tokens=20, speculation="lookahead")
    assert reply.token_ids == greedy(model, prompt, 20)
    reply = llm.generate(prompt, max_tokens=6, beam_width=3)
    assert reply.token_ids == greedy(model, prompt, 6, num_beams=3)


def test_it_can_be_quantized_and_updated(olmo, folder):
    assert_same_logits(*olmo, atol=0.3, quantize="int8")
    with pytest.raises(AssertionError):
        assert_same_logits(*olmo, quantize="int8")
    llm, model = LLM(str(folder)), save_tiny(folder.parent / "newer", "olmo2")
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    llm.update_weights(model.state_dict())
    assert llm.generate([4, 5], max_tokens=9).token_ids == greedy(model, [4, 5], 9)


@pytest.mark.parametrize(
    ("architecture", "overrides", "cause"),
    [
        ("falcon", {"alibi": True}, "ALiBi"),
        ("mpt", {}, "own attention mask"),
        ("openai-gpt", {}, "call the attention interface 0 times"),
        ("diffllama", {}, "2 layers call the attention interface 4 times"),
        ("granite_swa", {}, "attention sinks"),
        ("mamba", {}, "linear_attention|state-space"),
        ("bert", {}, "neither causal nor"),
    ],
)
def test_what_cannot_be_right_is_refused_before_any_weight(
    architecture, overrides, cause, tmp_path
):
    save_tiny(tmp_path, architecture, **overrides)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=f"'{architecture}' in config.json .*({cause})"):
        open_checkpoint(str(tmp_path))


def test_a_failure_without_a_message_is_refused_by_its_type(olmo, monkeypatch):
    def fail(*_):
        raise NotImplementedError

    monkeypatch.setattr(olmo2.Olmo2MLP, "__init__", fail)
    with pytest.raises(StartupError, match=r"'olmo2' in config.json .*: NotImplementedError$"):
        open_checkpoint(str(olmo[0]))


def test_the_context_ends_where_the_rope_would_change(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [3.0] * 6}
    sizes = {"original_max_position_embeddings": 70, "pad_token_id": 0}
    model = save_tiny(tmp_path, "phi3", rope_parameters=rope, **sizes)
    assert open_checkpoint(str(tmp_path)).spec.context_length == 70
    assert_same_logits(tmp_path, model)


def rotates_by_row(forward):
    return lambda self, x, position_ids: forward(self, x, torch.arange(x.shape[1])[None])


def mixes_rows(forward):
    return lambda self, x: forward(self, x + 0.02 * x.cumsum(1))


def hides_a_scale(attention):
    return lambda *given, scaling, **rest: attention(*given, scaling=1.02 * scaling, **rest)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize(
    ("owner", "name", "fault", "where"),
    [
        (olmo2.Olmo2RotaryEmbedding, "forward", rotates_by_row, "layers.0.self_attn"),
        (olmo2.Olmo2MLP, "forward", mixes_rows, "layers.0"),
        (olmo2, "eager_attention_forward", hides_a_scale, "layers.0.self_attn"),
    ],
)
def test_the_check_finds_small_faults_in_bfloat16(
    olmo, kernels, owner, name, fault, where, monkeypatch
):
    how = {"dtype": "bfloat16", "kernels": kernels, "kv_cache_tokens": 64, "threads": 1}
    make_engine(olmo[0], **how)
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    with pytest.raises(StartupError, match=f"model.{where} is .* off the eager model's"):
        make_engine(olmo[0], **how)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "model.safetensors has no tensor model.norm.weight"),
        ({"lm_head.weight": None}, "model.safetensors has no tensor lm_head.weight"),
        ({"model.gate": torch.ones(1)}, "model.safetensors holds model.gate"),
        (
            {"lm_head.weight": torch.ones(3, 48)},
            r"lm_head.weight in model.safetensors .* \[3, 48\]",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_named(folder, changes, message):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        LLM(str(folder))


def test_tensor_parallelism_is_refused(olmo):
    with pytest.raises(StartupError, match="--tensor-parallel"):
        LLM(str(olmo[0]), tensor_parallel=2)


def test_drafters_of_states_are_refused_before_any_work(olmo, tmp_path, monkeypatch):
    monkeypatch.setattr("nereid.engine.loading.LoadedModel.__init__", None)
    (tmp_path / "config.json").write_text("{}")
    save_file({"0.0.linear.weight": torch.ones(48, 48)}, tmp_path / "medusa_lm_head.safetensors")
    with pytest.raises(StartupError, match="medusa needs a model of one of the built-in families"):
        LLM(str(olmo[0]), draft_model=str(tmp_path))
    with pytest.raises(StartupError, match="needs a model of one of the built-in families"):
        next(distil(Settings(model=str(olmo[0])), {"medusa": tmp_path}, (["a"], ["b"]), 9, 1))


def test_a_checkpoints_code_runs_only_when_trusted(olmo, folder, tmp_path, monkeypatch):
    modules = tmp_path / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    monkeypatch.syspath_prepend(modules)
    mark, config = tmp_path / "ran", folder / "config.json"
    (folder / "own.py").write_text(REMOTE_CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(config, auto_map=classes)
    LLM(str(folder))
    edit_json(config, model_type="own")
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes())
    with pytest.raises(StartupError, match=r"'own' .* --trust-remote-code"):
        LLM(str(folder))
    assert not mark.exists()
    reply = LLM(str(folder), trust_remote_code=True).generate([4, 5], max_tokens=5)
    assert (reply.token_ids, mark.exists()) == (greedy(olmo[1], [4, 5], 5), True)
