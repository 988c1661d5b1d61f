"""Comments in a silent stream, and the bounds of the store of responses."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from nereid.gateway.api_error import ApiError
from nereid.gateway.openai.responses.store import ResponseStore
from nereid.gateway.request_context import KEEPALIVE, RequestContext
from nereid.settings import Settings


def test_a_silent_stream_gets_comments_before_its_first_event_and_between_others():
    sent = []

    async def send(message):
        sent.append(message.get("body", message.get("status")))

    async def events():
        for number in (1, 2):
            while not (sent and sent[-1] == KEEPALIVE):
                await asyncio.sleep(0.005)
            yield [number]

    async def stream():
        request = SimpleNamespace(state=SimpleNamespace(model=None), headers={})
        await RequestContext(request, send, Settings(keepalive_seconds=0.02)).stream(events())
        await asyncio.sleep(0.05)

    asyncio.run(asyncio.wait_for(stream(), 20))
    assert sent[:2] == [200, KEEPALIVE]
    assert [x for x in sent[1:] if x != KEEPALIVE] == [b"data: 1\n\n", b"data: 2\n\n", b""]
    assert sent[-1] == b""


def test_the_store_keeps_the_newest_whole_and_within_its_bytes():
    store, sizes = ResponseStore(20_000), random.Random(0).choices(range(1000, 5000), k=60)
    for newest, size in enumerate(sizes):
        store.add({"id": str(newest), "output": ["\n"]}, [str(newest % 10) * size])
        kept, held = [], []
        for at in range(newest + 1):
            try:
                history = store.history(str(at), held.append)
            except ApiError:
                assert not kept
                continue
            assert history == [str(at % 10) * sizes[at], "\n"]
            assert store.response(str(at), "id", held.append) == {"id": str(at), "output": ["\n"]}
            assert held[-1] < 100 < sizes[at] < held[-2]  # what was read counts for the request
            kept.append(sizes[at])
        assert min(10_000, sum(sizes[: newest + 1])) <= sum(kept) <= 20_000


@pytest.mark.parametrize("max_bytes", [0, 100])
def test_a_response_larger_than_the_store_is_not_kept(max_bytes):
    store = ResponseStore(max_bytes)
    store.add({"id": "a"}, ["a" * 100])
    with pytest.raises(ApiError, match="has not stored 'a'"):
        store.response("a", "id", print)
