"""A model or a setting that cannot work gives one message with the cause."""

import codecs
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from nereid import LLM, InvalidRequest, StartupError
from nereid.settings import Settings
from support.models import edit_json, greedy, random_ids, save_tiny


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny[0], tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "abacus"}, "lacks the architecture 'abacus' in config.json"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"hidden_act": "tanh"}, "activation 'tanh'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"num_hidden_layers": 3}, "model.safetensors has no tensor layers.2."),
        ({"num_hidden_layers": 1}, "model.safetensors holds model.layers.1."),
        ({"intermediate_size": 70}, r"gate_proj.weight .* \[72, 48\], but .* \[70, 48\]"),
    ],
)
def test_a_config_that_does_not_fit(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        LLM(str(folder))


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"]
)
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(StartupError, match=name):
        LLM(str(folder))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(StartupError, match=name):
        LLM(str(folder))


def test_shards_must_agree_with_their_index(tmp_path):
    save_tiny(tmp_path, shard="40KB")
    index = tmp_path / "model.safetensors.index.json"
    places, key = json.loads(index.read_text())["weight_map"], "model.embed_tokens.weight"
    shard = places["model.norm.weight"]
    for changed, message in [
        (places | {"extra": shard}, f"{shard} lacks extra"),
        (places | {key: "gone.safetensors"}, "index.json names gone.safetensors"),
        (places | {key: f"../{tmp_path.name}/{places[key]}"}, "not in its folder"),
        ({k: v for k, v in places.items() if k != "model.norm.weight"}, "model.norm.weight"),
    ]:
        edit_json(index, weight_map=changed)
        with pytest.raises(StartupError, match=message):
            LLM(str(tmp_path))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_quantized_tensor_is_not_taken_for_floats(folder, tiny, dtype):
    tensors = tiny[1].state_dict() | {"lm_head.weight": torch.ones(323, 48).to(dtype)}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"lm_head\.weight in model\.safetensors"):
        LLM(str(folder))


def test_a_pickle_gives_its_tensors_but_runs_no_code(folder, tiny):
    class Payload:
        def __reduce__(self):
            return Path.touch, (folder / "ran",)

    (folder / "model.safetensors").unlink()
    torch.save(tiny[1].state_dict(), path := folder / "pytorch_model.bin")
    assert LLM(str(folder)).generate([4, 5], max_tokens=5).token_ids == greedy(tiny[1], [4, 5], 5)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(StartupError, match=r"pytorch_model\.bin is damaged"):
        LLM(str(folder))
    torch.save({"lm_head.weight": Payload()}, path)
    with pytest.raises(StartupError, match=r"pytorch_model\.bin .* more than tensors"):
        LLM(str(folder))
    assert not (folder / "ran").exists()


def test_configs_saved_with_a_bom_and_crlf_read_the_same(folder, tiny):
    for name in ("config.json", "generation_config.json"):
        text = (folder / name).read_bytes().replace(b"\n", b"\r\n")
        (folder / name).write_bytes(codecs.BOM_UTF8 + text)
    reply = LLM(str(folder)).generate(random_ids(5), max_tokens=5)
    assert reply.token_ids == greedy(tiny[1], random_ids(5), 5)


def test_without_a_tokenizer_ids_still_work(folder, tiny):
    (folder / "tokenizer.json").unlink()
    llm = LLM(str(folder))
    assert llm.generate([4, 5], max_tokens=5).token_ids == greedy(tiny[1], [4, 5], 5)
    with pytest.raises(InvalidRequest, match="no tokenizer"):
        llm.generate("text")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "/no/such/folder"}, "'/no/such/folder': it is not a folder"),
        ({"model": "/no/such/file.gguf"}, "file.gguf is missing"),
        ({"model": "not a/hub/id"}, "'not a/hub/id': .*hub did not provide it"),
        ({"kv_cache_tokens": 10**13}, "too little memory .* --kv-cache-tokens"),
        ({"device": "cuda:99"}, "device 'cuda:99' is not available"),
        ({"device": "abacus"}, "device 'abacus' is not available"),
        ({"dtype": "int3"}, "dtype: expected one of auto, bfloat16, float16, float32"),
        ({"dtype": "float16", "kernels": "portable"}, "portable kernels cannot run"),
        ({"max_batch_size": 0}, "max_batch_size: expected int >= 1"),
    ],
)
def test_a_setting_that_cannot_work(tiny, settings, message):
    with pytest.raises(StartupError, match=message):
        LLM(**{"model": str(tiny[0]), "device": "cpu"} | settings)


def test_settings_come_from_flags_then_variables_and_survive_a_round_trip(monkeypatch):
    monkeypatch.delenv("NEREID_CHECK_KERNELS")
    for name, value in {"MAX_QUEUE": "7", "DTYPE": "float32", "THREADS": ""}.items():
        monkeypatch.setenv(f"NEREID_{name}", value)
    settings = Settings.from_environment(dtype="bfloat16", model="007")
    assert settings == Settings(max_queue=7, dtype="bfloat16", model="007")
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert Settings.from_environment() == settings
