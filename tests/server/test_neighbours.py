"""One request never harms another. These check who is answered and how; a benchmark times it."""

import asyncio
import json
import re
import time
import urllib.error
import urllib.request

import msgspec
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from nereid_client import DeadlineExceeded
from soak.neighbours import MIB, failure_of, neighbours_of
from soak.shared_memory import can_mount, full_shm, serving_apart
from support.models import user
from support.server import RawStream, wait_until

pytestmark = pytest.mark.alone

CHAT = "https://chat.example.com"
QUEUE = 256
SMALL = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_tiny):
    flags = ["--kv-cache-tokens=262144", "--threads=1", f"--max-queue={QUEUE}"]
    folder = tmp_path_factory.mktemp("neighbours")
    with serving_apart(folder, long_tiny, *flags, f'--allowed-origins=["{CHAT}"]') as started:
        yield started


@pytest.fixture
def beside(server):
    """Runs a coroutine function that takes the neighbours."""

    async def run(scenario):
        async with neighbours_of(server) as neighbours:
            await scenario(neighbours)

    yield lambda scenario: asyncio.run(run(scenario))
    gauges = ("requests_running", "requests_waiting", "kv_pages_used")
    wait_until(lambda: not any(map(server.metric, gauges)), 120)


def counter(server, outcome):
    name = f'requests_total{{outcome="{outcome}"}}'
    before = server.metric(name)
    return lambda: server.metric(name) - before


async def until(condition):
    await asyncio.to_thread(wait_until, condition, 120)


async def ask_small(neighbours, **fields):
    async with asyncio.timeout(60), neighbours.post(SMALL | fields) as response:
        assert response.status == 200, await response.text()
        return (await response.json())["choices"][0]["text"]


def call(server, path, body=None, method=None, **headers):
    data = None if body is None else json.dumps(body).encode()
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    request = urllib.request.Request(server.api_url + path, data, headers, method=method)
    try:
        reply = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, reply.headers, reply.read().decode()


def ask_vllm(server, text, **sampling):
    body = {"text_input": text, "sampling_parameters": json.dumps(sampling)}
    try:
        with server.http("/v2/models/vllm_model/generate", body) as reply:
            return reply.read().decode()
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.read().decode()


def test_a_reply_that_finds_no_shared_memory_fails_alone(server, beside):
    if not can_mount():
        pytest.skip("this machine allows no private /dev/shm")
    failed, options = counter(server, "internal"), {"max_tokens": 150, "ignore_eos": True}

    async def scenario(neighbours):
        async def streamed():
            return [x async for p in neighbours.client.stream("a", **options) for x in p.token_ids]

        expected = await streamed()
        with full_shm(server):
            async with neighbours.replies_that_find_no_shared_memory() as large:
                while not large.done():
                    assert await asyncio.gather(*(streamed() for _ in range(8))) == [expected] * 8

    beside(scenario)
    wait_until(lambda: failed() == 2)


@pytest.mark.parametrize(
    "sampling",
    [{"seed": 2**64}, {"stop_token_ids": [2**64]}, {"logit_bias": {str(2**64): 1}}],
    ids=lambda sampling: next(iter(sampling)),
)
def test_a_number_that_no_message_can_carry_is_refused_by_name(server, sampling):
    assert f"[invalid_request] {next(iter(sampling))}: " in ask_vllm(server, "a", **sampling)


def test_a_replys_size_is_bounded_before_any_work(server, beside):
    before = server.metric("prompt_tokens_total")

    async def oversized(neighbours):
        async with neighbours.oversized_reply():
            pass
        options = {"num_return_sequences": 16, "num_top_log_probs": 20, "max_tokens": 1}
        scored = neighbours.client.generate([7] * 20000, return_prompt_log_probs=True, **options)
        assert re.search("6720000 log prob.* limit is 4194304", str(await failure_of(scored)))
        chat = {"messages": user("7" * 20000), "n": 16, "prompt_logprobs": 20, "max_tokens": 1}
        async with neighbours.post(chat, "/v1/chat/completions") as response:
            assert "--max-reply-log-probs" in await response.text()

    async def large(neighbours):
        async with neighbours.large_reply(tokens=1000):
            await ask_small(neighbours)

    beside(oversized)
    assert server.metric("prompt_tokens_total") == before
    beside(large)


def test_a_compilation_that_was_given_up_stops(server, beside):
    (engine,) = server.engines()
    before = engine.memory_info().rss

    async def scenario(neighbours):
        async with neighbours.costly_guides():
            pass
        assert await ask_small(neighbours, guided_choice=["x", "y"], max_tokens=1) in ("x", "y")

    beside(scenario)
    assert engine.memory_info().rss - before < 100 * MIB
    (helper,) = wait_until(lambda: len(found := server.processes("guide_trials")) == 1 and found)
    helper.kill()
    assert call(server, "/v1/completions", SMALL | {"guided_regex": "z+"})[0] == 200


def test_large_guides_are_bounded_together_and_leave_room_for_small_ones(server, beside):
    (engine,) = server.engines()
    before = engine.memory_info().rss

    async def scenario(neighbours):
        async with neighbours.large_guides(count=12) as statuses:
            await until(lambda: statuses.total() == 12)
            assert engine.memory_info().rss - before < 500 * MIB
            assert statuses.keys() == {200, 429}
            assert 0 < server.metric("guide_bytes") <= 384 * MIB
            assert await ask_small(neighbours, guided_choice=["x", "y"], max_tokens=1) in ("x", "y")

    beside(scenario)
    wait_until(lambda: server.metric("guide_bytes") == 0)


def test_small_requests_and_health_pass_huge_prompts_whose_deadlines_count(server, beside):
    async def scenario(neighbours):
        client, huge = neighbours.client, {"truncate": 9, "deadline_ms": 60}
        async with neighbours.huge_prompts(count=10) as large:
            await until(lambda: server.metric("requests_waiting") or large.done())
            assert not large.done()
            late = [
                client.generate(" " * MIB, max_tokens=1, **huge),
                client.embed([" " * MIB] * 4, **huge),
            ]
            errors = await asyncio.gather(*map(failure_of, late))
            assert [type(error) for error in errors] == [DeadlineExceeded] * 2
            await ask_small(neighbours)
            async with neighbours.session.get(f"{server.api_url}/health") as health:
                assert health.status == 200
            assert not large.done()

    beside(scenario)
    sampling = {"truncate_prompt_tokens": 9, "deadline_ms": 1}
    assert "[deadline_exceeded]" in ask_vllm(server, " " * MIB, **sampling)


def test_the_time_spent_tokenizing_leaves_the_ids_as_they_are(server):
    def ids(**more):
        tensors = []
        for name, value in ({"text_input": " " * MIB, "truncate": 9} | more).items():
            kind, dtype = ("BYTES", object) if name == "text_input" else ("INT32", np.int32)
            tensors.append(triton.InferInput(name, [1, 1], kind))
            tensors[-1].set_data_from_numpy(np.array([[value]], dtype))
        with triton.InferenceServerClient(server.url) as client:
            wanted = [triton.InferRequestedOutput("input_ids")]
            result = client.infer("preprocessing", tensors, outputs=wanted, client_timeout=120)
        return result.as_numpy("input_ids")[0].tolist()

    assert ids(deadline_ms=200000) == ids()


def test_the_gateway_refuses_a_flood_itself_and_the_gauge_counts_the_rest(server, beside):
    refused, extra = counter(server, "overloaded"), 100

    async def scenario(neighbours):
        async with neighbours.many_streams(64 + QUEUE + extra) as statuses:
            await until(lambda: statuses[429] == extra == refused())
            await until(lambda: server.metric("requests_waiting") >= QUEUE)
            await ask_small(neighbours, priority=-1)

    beside(scenario)
    assert server.log.count("outcome=overloaded status=429") == extra


@pytest.mark.parametrize("kind", ["long_list", "long_list_of_beams"])
def test_a_list_takes_one_turn_and_shares_the_seats(server, beside, kind):
    async def scenario(neighbours):
        async with getattr(neighbours, kind)():
            await until(lambda: server.metric("requests_running"))
            await until(lambda: server.metric("requests_waiting"))
            await asyncio.gather(*(ask_small(neighbours) for _ in range(3)))
            assert server.metric("requests_waiting") < 10

    beside(scenario)


def test_a_list_longer_than_the_queue_is_answered_in_order(server):
    prompts = [[5 + n % 200] * (1 + n % 7) for n in range(256)]
    body = SMALL | {"prompt": prompts, "n": 2, "temperature": 0, "echo": True, "logprobs": 0}
    choices = json.loads(call(server, "/v1/completions", body)[2])["choices"]
    assert [each["index"] for each in choices] == list(range(512))
    lengths = [len(each["logprobs"]["tokens"]) - 2 for each in choices]
    assert lengths[::2] == lengths[1::2] == list(map(len, prompts))


def test_only_an_allowed_web_page_can_drive_the_gateway(server):
    before, plain = server.metric("prompt_tokens_total"), {"content_type": "text/plain"}
    rebound = {"origin": "http://other.example:9000", "host": "other.example:9000"}
    for headers in ({"origin": "https://other.example"}, {"origin": "null"}, rebound):
        for path in ("/v1/completions", "/generate"):
            status, answer, text = call(server, path, SMALL, **plain, **headers)
            assert (status, answer["access-control-allow-origin"]) == (403, None)
            assert "--allowed-origins" in text
    assert server.metric("prompt_tokens_total") == before

    asked = {"access_control_request_method": "POST", "access_control_request_headers": "x-a"}
    status, answer, _ = call(server, "/v1/completions", method="OPTIONS", origin=CHAT, **asked)
    assert (status, answer["access-control-allow-headers"]) == (200, "x-a")
    for body, expected in [(SMALL, 200), (SMALL | {"stream": True}, 200), ({}, 400)]:
        status, answer, _ = call(server, "/v1/completions", body, origin=CHAT)
        assert (status, answer["access-control-allow-origin"]) == (expected, CHAT)
    assert call(server, "/v1/completions", SMALL, origin=server.api_url)[0] == 200


def test_the_gateways_refusals_are_logged_and_counted_once(server):
    time.sleep(1.5)  # for those of earlier tests to be counted
    refused = counter(server, "invalid_request")
    cases = {
        "model": ("/v1/completions", SMALL | {"model": "secret"}, "status=404 code=model_not"),
        "route": ("/v1/secret", SMALL, "status=404 code=unknown_url"),
        "field": ("/v1/completions", SMALL | {"secret": 1}, "status=400 code=unknown_parameter"),
        "client": ("/v1/completions", SMALL | {"seed": 2**64}, "status=400"),
        "engine": ("/v1/completions", SMALL | {"top_p": 7}, "input=top_p"),
    }
    for name, (path, body, words) in cases.items():
        call(server, path, body, x_request_id=name)
        line = f'request="{name}" outcome=invalid_request {words}'
        wait_until(lambda line=line: line in server.log)
    wait_until(lambda: refused() >= len(cases))
    assert [server.log.count(f'request="{name}"') for name in cases] == [1] * len(cases)
    assert "secret" not in server.log


@pytest.mark.parametrize(
    ("cause", "words"),
    [(None, r"\[internal\] a part .* was lost"), (["overloaded", "full"], r"\[overloaded\] full")],
)
def test_a_chunk_after_a_gap_is_an_error(server, cause, words):
    def send(number, is_last, error=None):
        chunk = [f"gapped {words}", number, is_last, None, False, time.monotonic(), error]
        packed = msgspec.msgpack.encode(chunk)
        tensor = triton.InferInput("chunk", [1, len(packed)], "UINT8")
        tensor.set_data_from_numpy(np.frombuffer(packed, np.uint8)[None])
        raw.client.async_stream_infer("postprocessing", [tensor])

    with RawStream(server) as raw:
        send(0, is_last=False)
        send(2, is_last=True, error=cause)
        with pytest.raises(InferenceServerException, match=words):
            list(raw.responses())


def test_a_stop_is_clean_however_long_a_model_takes_to_unload(server):
    server.processes("/vllm_model/1/model.py")[0].suspend()
    server.process.terminate()
    assert server.process.wait(120) == 0
    assert server.processes() == []
    assert not re.search(r"Exit timeout|Signal \((6|11)|corrupted|Traceback", server.log)
