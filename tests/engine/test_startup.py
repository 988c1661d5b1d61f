"""A model or a setting that cannot work gives one message with the cause."""

import codecs
import shutil

import pytest

from nereid import LLM, InvalidRequest, StartupError
from nereid.settings import Settings
from support.models import edit_json, greedy, random_ids


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny[0], tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba' is not one of llama, mistral"),
        ({"hidden_act": "tanh"}, "activation 'tanh'"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"num_hidden_layers": 3}, "no tensor layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "model.safetensors holds model.layers.1."),
        ({"intermediate_size": 70}, r"gate_proj.weight .* \[72, 48\], but .* \[70, 48\]"),
    ],
)
def test_a_config_that_does_not_fit(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=message):
        LLM(str(folder))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(StartupError, match=name):
        LLM(str(folder))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(StartupError, match=name):
        LLM(str(folder))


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
    for name, value in {"MAX_QUEUE": "7", "DTYPE": "float32", "THREADS": ""}.items():
        monkeypatch.setenv(f"NEREID_{name}", value)
    settings = Settings.from_environment(dtype="bfloat16", model="007")
    assert settings == Settings(max_queue=7, dtype="bfloat16", model="007")
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert Settings.from_environment() == settings
