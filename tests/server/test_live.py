"""Embeddings, live updates and the attention window, on one server whose weights keep changing."""

import asyncio
import json
import shutil
import signal
import subprocess
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from safetensors.torch import load_file, save_file

from nereid_client import (
    AsyncClient,
    Client,
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    Unavailable,
)
from support.models import PASSAGE, greedy, save_tiny, sentencepiece_style_tokenizer, user
from support.server import NEREID, is_alive, running, wait_until
from support.traffic import read_trace

TOKENIZER = sentencepiece_style_tokenizer()
TEXTS = [PASSAGE[:length] for length in (120, 1, 33, 70)]
PROMPT = PASSAGE[:36]  # over a page, and with its reply within the window
SHORT = {"max_tokens": 12, "ignore_eos": True}
STALL_SECONDS = 5


class Checkpoints:
    """Three models, and which of them each of a server's versions is."""

    def __init__(self, folder):
        self.folder, self.models, self.by_version = folder, {}, ["first"]
        for seed, name in enumerate(["first", "second", "third"]):
            model = self.models[name] = save_tiny(folder / name)
            torch.manual_seed(seed)
            for parameter in model.parameters():
                parameter.data += 0.1 * torch.randn_like(parameter)
            model.save_pretrained(folder / name)
        ids = TOKENIZER.encode(PROMPT)
        self.replies = {n: greedy(m, ids, 12, eos_token_id=None) for n, m in self.models.items()}
        assert len({*map(tuple, self.replies.values())}) == 3
        tensors = load_file(folder / "second/model.safetensors")
        del tensors["model.norm.weight"]
        save_file(tensors, folder / "lacking.safetensors")

    @property
    def version(self):
        return len(self.by_version) - 1

    @property
    def another(self):
        return "third" if self.by_version[-1] == "second" else "second"

    def update(self, client, name=None, like=None):
        name = name or self.another
        assert client.update_weights(name, timeout=90) == self.version + 1
        self.by_version.append(like or name)

    def check(self, reply):
        assert reply.token_ids == self.replies[self.by_version[reply.weights_version]]
        return reply.weights_version

    def check_served(self, client):
        def answer():
            with suppress(Unavailable):
                return client.generate(PROMPT, timeout=60, **SHORT)

        assert self.check(wait_until(answer, 120)) == self.version

    def pooled(self, ids, pooling="last"):
        model = self.models[self.by_version[-1]].model
        states = model(torch.tensor([ids])).last_hidden_state[0].detach()
        return (states[-1] if pooling == "last" else states.mean(0)).numpy()

    def update_under_load(self, client):
        old, stop, replies = self.version, threading.Event(), []

        def keep_asking():
            while not stop.is_set():
                replies.append(client.generate(PROMPT, timeout=90, **SHORT))

        with ThreadPoolExecutor(6) as pool:
            askers = [pool.submit(keep_asking) for _ in range(6)]
            try:
                wait_until(lambda: len(replies) > 12)
                self.update(client)
                later = client.generate_many([PROMPT] * 6, **SHORT)
            finally:
                stop.set()
        for asker in askers:
            asker.result()
        assert {*map(self.check, later)} == {old + 1}
        assert {*map(self.check, replies + later)} == {old, old + 1}


def start(folder, checkpoints, *flags):
    flags += (f"--update-dir={checkpoints.folder}", "--step-trace=steps.jsonl", "--threads=1")
    flags += ("--attention-window=64", "--kv-cache-tokens=4096", "--speculation=off")
    flags += (f"--stall-seconds={STALL_SECONDS}", f"--update-wait-seconds={STALL_SECONDS + 1}")
    command = [NEREID, "serve", "--model", checkpoints.folder / "first", *flags]
    return running(folder, command, XDG_STATE_HOME=str(folder / "state"))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("live")


@pytest.fixture(scope="module")
def server(folder, checkpoints):
    with start(folder, checkpoints, "--max-batch-size=8", "--max-queue=60") as started:
        yield started


def endless(client):
    stream = client.stream("a", ignore_eos=True, max_tokens=10**9)
    next(stream)
    return stream


def infer_over_grpc(control, texts):
    values = np.array(texts, object)[:, None]
    tensor = triton.InferInput("text_input", values.shape, "BYTES").set_data_from_numpy(values)
    return control.infer("embedding", [tensor], client_timeout=60)


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_embeddings_equal_transformers_alone_and_beside_streams(client, checkpoints, pooling):
    ids = [TOKENIZER.encode(text) for text in TEXTS]
    ids += [TOKENIZER.apply_chat_template(user("so"), add_generation_prompt=True)["input_ids"]]
    expected = np.array([checkpoints.pooled(own, pooling) for own in ids])
    found = client.embed([*TEXTS, user("so")], pooling=pooling)
    np.testing.assert_allclose([each.vector for each in found], expected, atol=1e-4)
    assert [each.prompt_tokens for each in found] == [len(own) for own in ids]

    streams = [endless(client), endless(client)]
    found = client.embed([*TEXTS * 17, user("so")], pooling=pooling, normalize=True)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose([each.vector for each in found[-5:]], expected, atol=1e-5)
    for stream in streams:
        stream.close()
    (cut,) = client.embed(TEXTS[:1], pooling=pooling, truncate=9)
    expected = checkpoints.pooled(ids[0][:1] + ids[0][-8:], pooling)
    np.testing.assert_allclose(cut.vector, expected, atol=1e-4)


def test_plain_infer_works_and_separate_requests_share_steps(server, folder, checkpoints):
    expected = [checkpoints.pooled(TOKENIZER.encode(text)) for text in TEXTS]
    tensor = {"name": "text_input", "shape": [4, 1], "datatype": "BYTES", "data": TEXTS}
    with server.http("/v2/models/embedding/infer", {"inputs": [tensor]}) as page:
        (vectors,) = [x for x in json.load(page)["outputs"] if x["name"] == "embedding"]
    np.testing.assert_allclose(np.reshape(vectors["data"], vectors["shape"]), expected, atol=1e-4)
    with pytest.raises(urllib.error.HTTPError, match="400"):
        server.http("/v2/models/embedding/generate", {"text_input": "a", "pooling": "max"})

    (engine,), steps = server.engines(), len(read_trace(folder / "steps.jsonl"))
    with triton.InferenceServerClient(server.url) as control, ThreadPoolExecutor(4) as pool:
        engine.send_signal(signal.SIGSTOP)
        results = [pool.submit(infer_over_grpc, control, [text]) for text in TEXTS]
        time.sleep(1)
        engine.send_signal(signal.SIGCONT)
        found = [result.result().as_numpy("embedding")[0] for result in results]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert max(step["sequences"] for step in read_trace(folder / "steps.jsonl")[steps:]) > 1


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", "b c " * 149], {}, "text 1: the prompt has 300 tokens, and the context holds 256"),
        (["a", "b" * 2_000_000], {}, "text 1: text_input: 2000000 bytes is over"),
        (["a"], {"pooling": "max"}, "^pooling: expected one of last, mean"),
        (["a"], {"max_tokens": 3}, "max_tokens: there is no such option"),
        ([[{"role": "user"}]], {}, r"messages\[0\]"),
        ("a", {}, "not one text"),
    ],
)
def test_what_cannot_be_embedded(client, texts, options, message):
    with pytest.raises(InvalidRequest, match=message):
        client.embed(texts, **options)


def test_embeddings_queue_overflow_and_are_cancelled_as_replies_are(server, client):
    async def give_up():
        async with AsyncClient(server.url) as other:
            task = asyncio.ensure_future(other.embed(["a"] * 40))
            await asyncio.to_thread(wait_until, lambda: server.metric("requests_waiting") == 40)
            with pytest.raises(Overloaded, match="68 requests"):
                await other.embed(["a"] * 40)
            task.cancel()
            await asyncio.to_thread(wait_until, lambda: not server.metric("requests_waiting"))

    streams = [endless(client) for _ in range(8)]
    asyncio.run(give_up())
    for stream in streams:
        stream.close()


def test_a_conversation_and_a_reply_run_past_the_context(client):
    assert len(client.generate("a", max_tokens=300, ignore_eos=True).token_ids) == 300
    with client.conversation() as conversation:
        replies = [conversation.generate(text, **SHORT) for text in (PASSAGE, PASSAGE * 12)]
    assert 256 < replies[0].prompt_tokens < replies[1].prompt_tokens
    assert [len(reply.token_ids) for reply in replies] == [12, 12]


def test_an_update_under_load_loses_no_request_and_mixes_no_versions(server, client, checkpoints):
    checkpoints.update_under_load(client)
    assert server.metric("weights_version") == checkpoints.version
    (found,) = client.embed([PROMPT])
    assert found.weights_version == checkpoints.version
    np.testing.assert_allclose(
        found.vector, checkpoints.pooled(TOKENIZER.encode(PROMPT)), atol=1e-4
    )


def test_an_update_drops_cached_prefixes_and_keeps_conversations(server, client, checkpoints):
    with client.conversation() as conversation:
        said = conversation.generate("one", **SHORT).text
        assert [client.generate(PROMPT, **SHORT) for _ in range(2)][1].cached_tokens
        command = [NEREID, "update-weights", checkpoints.another, "--url", server.url]
        printed = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
        checkpoints.by_version.append(checkpoints.another)
        assert printed == f"weights version {checkpoints.version}\n"
        reply = client.generate(PROMPT, **SHORT)
        assert (checkpoints.check(reply), reply.cached_tokens) == (checkpoints.version, 0)
        parts = list(conversation.stream("two", **SHORT))
    transcript = [*user("one"), {"role": "assistant", "content": said}, *user("two")]
    whole = client.generate(transcript, **SHORT)
    assert [token for part in parts for token in part.token_ids] == whole.token_ids
    assert {part.weights_version for part in parts} == {checkpoints.version}


def test_a_refused_update_changes_nothing(client, checkpoints):
    whole = (checkpoints.folder / "second/model.safetensors").read_bytes()
    (checkpoints.folder / "cut.safetensors").write_bytes(whole[:-9])
    for name, message in [
        ("lacking.safetensors", r"norm\.weight"),
        ("cut.safetensors", r"cut\.safetensors is damaged"),
        ("../first", "there is no '../first' inside"),
    ]:
        with pytest.raises(InvalidRequest, match=message) as refusal:
            client.update_weights(name)
        assert str(checkpoints.folder) not in str(refusal.value)
        checkpoints.check_served(client)


def test_an_update_whose_client_leaves_is_dropped(client, checkpoints):
    stream = endless(client)
    with pytest.raises(DeadlineExceeded):
        client.update_weights(checkpoints.another, timeout=0.5)
    checkpoints.check_served(client)
    stream.close()
    checkpoints.check_served(client)


@pytest.mark.long
def test_an_engine_comes_back_on_the_new_weights_or_not_at_all(server, checkpoints, folder):
    client = Client(server.url)  # the fixture's would outlive the server
    name, copy = checkpoints.another, checkpoints.folder / "copy"
    shutil.copytree(checkpoints.folder / name, copy)
    checkpoints.update(client, "copy", like=name)
    (old_triton,), (engine,) = server.processes("bin/tritonserver"), server.engines()
    old_triton.kill()
    wait_until(lambda: not is_alive(old_triton))
    wait_until(server.is_ready, 90)
    checkpoints.check_served(client)

    streams = [endless(client) for _ in range(8)]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.embed, ["a"])
        wait_until(lambda: server.metric("requests_waiting"))
        engine.kill()
        with pytest.raises(Unavailable, match="engine died"):
            waiting.result(30)
    del streams
    checkpoints.check_served(client)

    shutil.copyfile(checkpoints.folder / "first/model.safetensors", copy / "model.safetensors")
    server.engines()[0].kill()
    wait_until(lambda: "copy, have changed or gone" in server.log, 90)
    with pytest.raises(Unavailable):
        client.generate("a", **SHORT)
    client.close()
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0
    assert not list((folder / "state/nereid").iterdir())
    assert "Traceback" not in server.log


@pytest.mark.long
def test_replicas_of_several_ranks_update_together(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints")

    def check_both():
        wait_until(lambda: server.metric("kv_pages") == 2 * 4096 / 16, 120)
        steps = len(read_trace(tmp_path / "steps.jsonl"))
        for text in "abcd":  # idle replicas take turns
            (found,) = client.embed([text])
            np.testing.assert_allclose(
                found.vector, checkpoints.pooled(TOKENIZER.encode(text)), atol=1e-4
            )
            assert found.weights_version == checkpoints.version == server.metric("weights_version")
        assert {step["replica"] for step in read_trace(tmp_path / "steps.jsonl")[steps:]} == {0, 1}

    flags = ["--replicas=2", "--tensor-parallel=2"]
    with start(tmp_path, checkpoints, *flags) as server, Client(server.url) as client:
        checkpoints.update_under_load(client)
        with pytest.raises(InvalidRequest, match=r"norm\.weight"):
            client.update_weights("lacking.safetensors")
        # One replica is idle, and could write at once. The wait is longer than a stall.
        engines, stream = server.engines(), endless(client)
        with pytest.raises(Overloaded, match="nothing changed"):
            client.update_weights(checkpoints.another)
        stream.close()
        server.wait_until_idle()
        check_both()
        assert server.engines() == engines

        engines[0].kill()
        # Once its successor has a follower, it has chosen the weights that are about to be old.
        followers = set(server.processes("ranks.follower"))
        wait_until(lambda: set(server.processes("ranks.follower")) - followers, 90)
        checkpoints.update(client)
        check_both()
        assert "missed an update" in server.log
        assert is_alive(engines[1])
