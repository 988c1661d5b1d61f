"""Each other way to load a model reaches the engine's process, and answers through Triton."""

import pytest

from nereid import LLM
from nereid_client import Client
from support.gguf_files import converted, write
from support.models import TEMPLATE, greedy, random_ids, save_tiny, user
from support.server import serving

PROMPT = random_ids(40)
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "return_log_probs": True}


def test_a_gguf_file_with_its_own_tokenizer_and_template(tmp_path):
    model = save_tiny(tmp_path)
    metadata, tensors = converted(tmp_path, model.config)
    file = write(tmp_path / "tiny.gguf", metadata | {"tokenizer.chat_template": TEMPLATE}, tensors)
    expected = LLM(file).generate(user("the sea"), **OPTIONS)
    with serving(tmp_path, file, "--no-gateway") as server, Client(server.url) as client:
        assert client.generate(PROMPT, max_tokens=12).token_ids == greedy(model, PROMPT, 12)
        parts = list(client.stream(user("the sea"), **OPTIONS))
    assert "".join(part.text for part in parts) == expected.text != ""


def test_an_adapted_architecture_quantized_by_flag_and_by_rules(tmp_path):
    save_tiny(tmp_path, "olmo2", hidden_size=64, intermediate_size=128)
    rules = tmp_path / "rules.toml"
    rules.write_text('[[rule]]\nmodules = "mlp"\nprecision = "int4"\n')
    both, *halves = (
        LLM(str(tmp_path), **settings).generate(PROMPT, **OPTIONS)
        for settings in (
            {"quantize": "int8", "rules": str(rules)},
            {"quantize": "int8"},
            {"rules": str(rules)},
        )
    )
    flags = ["--no-gateway", "--quantize=int8", "--rules=rules.toml"]
    with serving(tmp_path, tmp_path, *flags) as server, Client(server.url) as client:
        reply = client.generate(PROMPT, **OPTIONS)
    assert reply.token_ids == both.token_ids
    served = pytest.approx(reply.log_probs, abs=1e-4)
    assert [each.log_probs == served for each in (both, *halves)] == [True, False, False]
