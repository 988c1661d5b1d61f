"""Many streams through a server whose parts are spread over several cores."""

import asyncio
import json
import re
from contextlib import ExitStack, aclosing, closing, suppress
from dataclasses import replace
from http.client import HTTPConnection

import pytest

from nereid.gateway.inboxes import UnreadParts
from nereid.gateway.triton_client import TritonClient
from nereid.gateway.workers import Workers
from nereid_client import AsyncClient, Client
from support.server import ENDLESS, is_alive, serving, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_tiny):
    flags = ["--stream-interval-ms=0", "--speculation=off", "--max-batch-size=16"]
    flags += ["--max-queue=8", "--gateway-workers=2", "--postprocessing-instances=3"]
    flags += ["--tokenizer-threads=2"]
    with serving(tmp_path_factory.mktemp("scaling"), long_tiny, *flags) as started:
        yield started


def successes(server, model):
    with server.http("/metrics", port=server.metrics_port) as page:
        line = rf'^nv_inference_request_success{{model="{model}".*}} (\d+)'
        return int(re.search(line, page.read().decode(), re.M)[1])


def with_a_feed(url):
    return TritonClient(url, UnreadParts(Workers()))


def streamed(kind, server, prompts, **options):
    async def parts(client, prompt):
        return [part async for part in client.stream(prompt, **options)]

    async def run():
        async with kind(server.url) as client:
            await client.describe()  # calls that wait for a connection start in any order
            return await asyncio.gather(*(parts(client, prompt) for prompt in prompts))

    return asyncio.run(run())


def joined(parts, index):
    own = [part for part in parts if part.index == index]
    lists = {
        name: [item for part in own for item in getattr(part, name)]
        for name in ("text", "token_ids", "log_probs", "top_log_probs")
    }
    unsteady = {"details": None, "is_last": True, "cum_log_prob": None, "cached_tokens": 0}
    return repr(replace(own[-1], **lists, **unsteady))  # which tells 1 from 1.0


def test_a_feed_brings_the_same_replies_without_postprocessing(server):
    prompts = [f"the sea {number}" for number in range(12)]
    options = {"max_tokens": 60, "temperature": 1, "seed": 3, "num_return_sequences": 2}
    options |= {"return_log_probs": True, "num_top_log_probs": 2, "stop_words": ["ea"]}
    before = successes(server, "postprocessing"), successes(server, "ensemble")
    fed = streamed(with_a_feed, server, prompts, **options, return_details=True)
    wait_until(lambda: successes(server, "ensemble") == before[1] + len(prompts))
    assert successes(server, "postprocessing") == before[0]
    for ours, theirs in zip(fed, streamed(AsyncClient, server, prompts, **options), strict=True):
        assert [joined(ours, n) for n in (0, 1)] == [joined(theirs, n) for n in (0, 1)]
        assert [part.is_last for part in ours].index(True) == len(ours) - 1
        assert ours[-1].details.used_seed == 3


def test_a_feed_is_renewed_under_running_replies(server, monkeypatch):
    """Triton keeps every response of a request until it ends."""
    monkeypatch.setattr("nereid.gateway.feed.RENEWAL_BYTES", 5000)
    prompts, options = ["the sea", "a wave"], {"max_tokens": 1000, "ignore_eos": True}
    start = successes(server, "generator")
    fed = streamed(with_a_feed, server, prompts, **options)
    wait_until(lambda: successes(server, "generator") > start + 20)
    for ours, theirs in zip(fed, streamed(AsyncClient, server, prompts, **options), strict=True):
        assert joined(ours, 0) == joined(theirs, 0)


def test_leaving_stops_a_request_on_a_feed_and_no_other(server):
    async def until(condition):
        await asyncio.to_thread(wait_until, condition)

    async def run():
        async with (
            with_a_feed(server.url) as client,
            aclosing(client.stream("stays", **ENDLESS)) as staying,
        ):
            await anext(staying)
            # Streaming or not, and running or queued.
            streams = [client.stream("a", **ENDLESS) for _ in range(10)]
            calls = [*map(anext, streams), *(client.generate("b", **ENDLESS) for _ in range(10))]
            leaving = [asyncio.ensure_future(call) for call in calls]
            await until(lambda: server.metric("requests_waiting") == 5)
            for task in leaving:
                task.cancel()
            await asyncio.wait(leaving)
            for stream in streams:
                await stream.aclose()
            await until(lambda: server.metric("requests_running") == 1)
            assert not server.metric("requests_waiting")
            await anext(staying)

    asyncio.run(run())
    server.wait_until_idle()


def test_instances_of_postprocessing_keep_each_streams_order(server):
    # Two streams, so that one's chunks follow each other closely. Their prompts need a thread.
    prompts, options = ["the sea " * 300, "a wave " * 300], {"max_tokens": 500, "ignore_eos": True}
    stubs = server.processes("/postprocessing/1/model.py")
    before = [stub.cpu_times().user for stub in stubs]
    streams = streamed(AsyncClient, server, prompts, **options)
    assert sum(stub.cpu_times().user > at for stub, at in zip(stubs, before, strict=True)) > 1
    with Client(server.url) as client:
        for prompt, parts in zip(prompts, streams, strict=True):
            whole = client.generate(prompt, **options)
            assert [token for part in parts for token in part.token_ids] == whole.token_ids
            assert "".join(part.text for part in parts) == whole.text


def gateway_workers(server):
    everyone = server.processes("nereid.gateway")
    return [process for process in everyone if process.parent() in everyone]


def test_the_gateways_workers_share_its_places(server):
    body = {"prompt": "a", "stream": True} | ENDLESS
    first, second = gateway_workers(server)
    gauges = "requests_running", "requests_waiting"

    def send():
        connection = HTTPConnection("127.0.0.1", server.api_port, timeout=60)
        connection.request("POST", "/v1/completions", json.dumps(body))
        return held.enter_context(closing(connection))

    with ExitStack() as held:
        for round_number, resting in enumerate([first, second], 1):
            resting.suspend()  # so that the other takes the connections
            try:
                for _ in range(12):
                    send()
                wait_until(lambda n=round_number: sum(map(server.metric, gauges)) == 12 * n)
            finally:
                resting.resume()
        assert send().getresponse().status == 429
        wait_until(lambda: "outcome=overloaded status=429" in server.log)  # not the engine's line
    server.wait_until_idle()


def test_a_response_that_one_worker_stored_is_found_by_the_other(server):
    body, found = {"input": "the sea", "max_output_tokens": 16}, []
    for resting in gateway_workers(server):
        resting.suspend()
        try:
            found.append(json.load(server.http("/v1/responses", body, server.api_port)))
        finally:
            resting.resume()
        body["previous_response_id"] = found[-1]["id"]
    assert found[1]["usage"]["input_tokens"] > found[0]["usage"]["input_tokens"]


def test_the_gateway_comes_back_whole_when_a_worker_dies(server):
    def answers():
        with suppress(OSError):
            return json.load(server.http("/v1/completions", {"prompt": "a"}, server.api_port))

    victim, other = gateway_workers(server)
    victim.kill()
    wait_until(lambda: not is_alive(other))
    assert wait_until(answers, 120)["usage"]["completion_tokens"]
    assert len(gateway_workers(server)) == 2


def test_all_the_workers_drain_and_end(server):
    wait_until(server.is_ready)
    body = {"prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": 200}
    streams = [server.http("/v1/completions", body, server.api_port) for _ in range(4)]
    server.process.terminate()
    assert all(stream.read().endswith(b"data: [DONE]\n\n") for stream in streams)
    assert server.process.wait(60) == 0
    assert server.processes() == []
    assert "Traceback" not in server.log
