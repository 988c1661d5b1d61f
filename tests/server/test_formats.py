"""Each other way to load a model reaches the engine's process, and answers through Triton."""

import pytest
import torch

from nereid import LLM
from nereid_client import Client
from support.gguf_files import converted, write
from support.models import (
    TEMPLATE,
    greedy,
    random_ids,
    save_tiny,
    sentencepiece_style_tokenizer,
    user,
)
from support.published import copy_of, truth_of
from support.server import serving

pytestmark = pytest.mark.long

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


def test_a_folder_that_comes_quantized_needs_no_flag(tmp_path):
    folder, truth = copy_of("gptq-act-order", tmp_path), truth_of("gptq-act-order")
    sentencepiece_style_tokenizer().save_pretrained(folder)
    expected = torch.tensor(truth["logits"][-1]).log_softmax(0)
    with serving(tmp_path, folder, "--no-gateway") as server, Client(server.url) as client:
        reply = client.generate(truth["ids"], **OPTIONS)
    assert reply.token_ids[0] == expected.argmax()
    assert reply.log_probs[0] == pytest.approx(float(expected.max()), abs=0.1)
    assert reply.token_ids == LLM(str(folder)).generate(truth["ids"], **OPTIONS).token_ids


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
