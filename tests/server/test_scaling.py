"""Many streams through a server whose parts are spread over several cores."""

import asyncio
import re
from contextlib import aclosing
from dataclasses import replace

import pytest

from nereid.gateway.triton_client import TritonClient
from nereid_client import AsyncClient
from support.server import ENDLESS, serving, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_tiny):
    flags = ["--stream-interval-ms=0", "--speculation=off", "--max-batch-size=16"]
    with serving(tmp_path_factory.mktemp("scaling"), long_tiny, *flags) as started:
        yield started


def successes(server, model):
    with server.http("/metrics", port=server.metrics_port) as page:
        line = rf'^nv_inference_request_success{{model="{model}".*}} (\d+)'
        return int(re.search(line, page.read().decode(), re.M)[1])


def streamed(kind, server, prompts, **options):
    async def parts(client, prompt):
        return [part async for part in client.stream(prompt, **options)]

    async def run():
        async with kind(server.url) as client:
            return await asyncio.gather(*(parts(client, prompt) for prompt in prompts))

    return asyncio.run(run())


def joined(parts, index):
    own = [part for part in parts if part.index == index]
    lists = {
        name: [item for part in own for item in getattr(part, name)]
        for name in ("text", "token_ids", "log_probs", "top_log_probs")
    }
    unsteady = {"details": None, "is_last": True, "cum_log_prob": None, "cached_tokens": 0}
    return replace(own[-1], **lists, **unsteady)


def test_a_feed_brings_the_same_replies_without_postprocessing(server):
    prompts = [f"the sea {number}" for number in range(12)]
    options = {"max_tokens": 60, "temperature": 1, "seed": 3, "num_return_sequences": 2}
    options |= {"return_log_probs": True, "num_top_log_probs": 2, "stop_words": ["ea"]}
    before = successes(server, "postprocessing"), successes(server, "ensemble")
    fed = streamed(TritonClient, server, prompts, **options, return_details=True)
    wait_until(lambda: successes(server, "ensemble") == before[1] + len(prompts))
    assert successes(server, "postprocessing") == before[0]
    for ours, theirs in zip(fed, streamed(AsyncClient, server, prompts, **options), strict=True):
        assert [joined(ours, n) for n in (0, 1)] == [joined(theirs, n) for n in (0, 1)]
        assert [part.is_last for part in ours].index(True) == len(ours) - 1
        assert ours[-1].details.used_seed == 3


def test_leaving_stops_a_request_on_a_feed_and_no_other(server):
    async def until(condition):
        await asyncio.to_thread(wait_until, condition)

    async def run():
        async with (
            TritonClient(server.url) as client,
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
