"""LoRA adapters through Triton, on two replicas, against the models that peft merges."""

import json
import re
import shutil
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from nereid_client import InvalidRequest
from support.loras import save_lora, save_two_loras
from support.models import greedy, random_ids, save_tiny, sentencepiece_style_tokenizer, user
from support.server import ENDLESS, serving, wait_until

PROMPT, COUNT = random_ids(40), 12
GREEDY = {"max_tokens": COUNT, "ignore_eos": True}
TOKENIZER = sentencepiece_style_tokenizer()
TEXT = "the sea"
CHAT_IDS = TOKENIZER.apply_chat_template(user(TEXT), add_generation_prompt=True, return_dict=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def models(folder):
    base = save_tiny(folder / "base", max_position_embeddings=65536)
    later = save_lora(folder / "open" / "later", base, seed=3)
    return save_two_loras(folder, base) | {"later": later}


@pytest.fixture(scope="module")
def server(folder, models):
    flags = [f"--lora={name}={folder / name}" for name in ("plain", "odd")]
    flags += [f"--lora-dir={folder / 'open'}", "--max-loras=2", "--served-model-name=base"]
    flags += ["--replicas=2", "--kv-cache-tokens=65536"]
    with serving(folder, folder / "base", *flags) as started:
        yield started


def expected(model, ids=PROMPT, count=COUNT):
    return greedy(model, ids, count, eos_token_id=None)


def post(server, path, body):
    try:
        with server.http(path, body, server.api_port) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as refusal:
        return refusal.code, json.load(refusal)


def listed(server):
    return {
        entry["id"]: entry.get("parent") for entry in post(server, "/v1/models", None)[1]["data"]
    }


def gauge(server):
    """Each series' labels and value."""
    with server.http("/metrics", port=server.metrics_port) as page:
        series = re.findall(r"^nereid_lora_requests_info{(.*)} (\S+)", page.read().decode(), re.M)
    return [(dict(re.findall(r'(\w+)="(.*?)"', labels)), float(at)) for labels, at in series]


def check_on_both_replicas(client, name, model):
    """Idle replicas take turns."""
    for _ in range(2):
        assert client.generate(PROMPT, lora_name=name, **GREEDY).token_ids == expected(model)


def test_two_adapters_and_the_base_in_one_batch(server, client, models):
    names = ["", "plain", "odd"]
    truth = [expected(models[name], count=40) for name in names]
    assert len({tuple(tokens) for tokens in truth}) == 3

    def ask(name):
        return client.generate(PROMPT, lora_name=name, max_tokens=40, ignore_eos=True).token_ids

    with ExitStack() as endless, ThreadPoolExecutor() as pool:
        for name in sorted(names * 2):  # so that every step of both replicas has all three
            next(endless.enter_context(closing(client.stream(PROMPT, lora_name=name, **ENDLESS))))
        assert list(pool.map(ask, names)) == truth


def test_the_other_triton_models_take_one(server, client, models):
    with client.conversation() as conversation:
        turn = conversation.generate(TEXT, lora_name="odd", **GREEDY)
    assert turn.token_ids == expected(models["odd"], CHAT_IDS)

    body = {"text_input": TEXT, "exclude_input_in_output": True}
    body["parameters"] = GREEDY | {"temperature": 0, "lora_name": "odd"}
    with server.http("/v2/models/vllm_model/generate", body) as answer:
        text = json.load(answer)["text_output"]
    reply = client.generate(TEXT, lora_name="odd", **GREEDY)
    assert (text, reply.token_ids) == (reply.text, expected(models["odd"], TOKENIZER.encode(TEXT)))

    base, odd = (client.embed([TEXT], lora_name=name)[0].vector for name in (None, "odd"))
    assert abs(base - odd).max() > 0.1
    with pytest.raises(InvalidRequest, match="lora_name: this server has no adapter 'even'"):
        client.generate(TEXT, lora_name="even")


@pytest.mark.parametrize("name", ["base", "odd"])
def test_the_model_chooses_one_on_every_api(server, client, name):
    own = {"lora_name": None if name == "base" else name, "max_tokens": COUNT}
    text, chat = (client.generate(prompt, **own).text for prompt in (TEXT, user(TEXT)))
    assert (name == "base") == (chat == client.generate(user(TEXT), max_tokens=COUNT).text)

    def ask(path, **body):
        status, answer = post(server, f"/v1/{path}", {"model": name} | body)
        assert (status, answer["model"]) == (200, name)
        return answer

    limits = {"max_tokens": COUNT, "temperature": 0}
    assert ask("completions", prompt=TEXT, **limits)["choices"][0]["text"] == text
    replies = [
        ask("chat/completions", messages=user(TEXT), **limits)["choices"][0]["message"]["content"],
        ask("messages", messages=user(TEXT), **limits)["content"][0]["text"],
        ask("responses", input=TEXT, max_output_tokens=COUNT, temperature=0)["output"][0][
            "content"
        ][0]["text"],
    ]
    assert {reply.strip() for reply in replies} == {chat.strip()}
    vector = client.embed([TEXT], lora_name=own["lora_name"], normalize=True)[0].vector
    assert ask("embeddings", input=TEXT)["data"][0]["embedding"] == pytest.approx(vector, abs=1e-5)
    parameters = {"max_new_tokens": COUNT, "adapter_id": own["lora_name"]}
    _, answer = post(server, "/generate", {"inputs": TEXT, "parameters": parameters})
    assert answer["generated_text"] == text


def test_vllms_routes_load_and_unload(server, client, models, folder):
    def complete():
        return post(server, "/v1/completions", {"model": "new", "prompt": TEXT, "max_tokens": 1})[0]

    assert (listed(server), complete()) == ({"base": None, "plain": "base", "odd": "base"}, 404)
    body = {"lora_name": "new", "lora_path": str(folder / "open" / "later")}
    with server.http("/v1/load_lora_adapter", body, server.api_port) as answer:
        assert b"Success" in answer.read()
    assert (complete(), listed(server)["new"]) == (200, "base")
    check_on_both_replicas(client, "new", models["later"])

    save_lora(folder / "open" / "dora", models[""], use_dora=True)
    for change, cause in [
        ({}, "already loaded"),
        ({"lora_name": "base"}, "the base model's name"),
        ({"lora_name": "a,b"}, "a name is"),
        ({"lora_path": ""}, "either lora_path or unload"),
        ({"lora_path": "dora", "load_inplace": True}, "DoRA is not supported"),
    ]:
        status, answer = post(server, "/v1/load_lora_adapter", body | change)
        assert status == 400
        assert cause in answer["error"]["message"]
    check_on_both_replicas(client, "new", models["later"])

    server.http("/v1/unload_lora_adapter", {"lora_name": "new"}, server.api_port).close()
    assert ("new" in listed(server), complete()) == (False, 404)
    assert post(server, "/v1/unload_lora_adapter", {"lora_name": "new"})[0] == 404


def test_the_gauge_names_the_running_adapters(server, client):
    def shows(running):
        labels = {"max_lora": "2", "running_lora_adapters": running, "waiting_lora_adapters": ""}
        return [each for each, _ in gauge(server)] == [labels]

    streams = [client.stream(PROMPT, lora_name=name, **ENDLESS) for name in ("plain", "odd")]
    with closing(streams[0]), closing(streams[1]):
        assert all(next(stream).token_ids for stream in streams)
        wait_until(lambda: shows("odd,plain"))
    wait_until(lambda: shows(""))
    assert abs(gauge(server)[0][1] - time.time()) < 30


def test_a_path_cannot_leave_the_folder(client, folder):
    (folder / "open" / "link").symlink_to(folder / "plain")
    shutil.copytree(folder / "plain", inner := folder / "open" / "inner")
    (inner / "adapter_config.json").unlink()
    (inner / "adapter_config.json").symlink_to(folder / "plain" / "adapter_config.json")
    for path in ("../plain", str(folder / "plain"), f"{folder}/open/../plain", "link", "none"):
        with pytest.raises(InvalidRequest, match=r"lora_path: there is no .* inside --lora-dir"):
            client.load_lora("new", path)
    with pytest.raises(InvalidRequest, match=r"adapter_config\.json leads out of --lora-dir"):
        client.load_lora("new", "inner")
    with pytest.raises(InvalidRequest, match="live updates are off"):
        client.update_weights("later")
    assert client.describe().loras == ("plain", "odd")


def test_a_running_request_keeps_the_weights_that_it_began_with(client, models, folder):
    shutil.copytree(folder / "plain", folder / "open" / "first")
    client.load_lora("tuned", "first")
    with closing(client.stream(PROMPT, lora_name="tuned", **ENDLESS)) as stream:
        tokens = next(stream).token_ids
        client.load_lora("tuned", "later", replace=True)
        check_on_both_replicas(client, "tuned", models["later"])
        client.unload_lora("tuned")
        while len(tokens) < 300:
            tokens += next(stream).token_ids
    assert tokens[:300] == expected(models["plain"], count=300)


def test_a_new_router_and_its_engines_have_the_same_adapters(server, client, models, folder):
    client.load_lora("kept", "later")
    client.unload_lora("plain")
    shutil.rmtree(folder / "plain")  # as a trainer deletes its older checkpoints
    (router,) = server.processes("serving.router")
    router.kill()
    wait_until(lambda: server.metric("engine_restarts_total") and client.describe().has_engine, 200)
    wait_until(lambda: client.describe().loras == ("odd", "kept"))
    check_on_both_replicas(client, "kept", models["later"])
    with pytest.raises(InvalidRequest, match="no adapter 'plain'"):
        client.generate(PROMPT, lora_name="plain")
    wait_until(lambda: len(gauge(server)) == 1)
