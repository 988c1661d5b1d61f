"""Heavy requests, for the soak, the tests and the benchmark. Each checks how it is answered."""

import asyncio
import json
import uuid
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp

from nereid_client import AsyncClient, InvalidRequest, NereidError

SECONDS = 200  # a request that takes longer has hung
MIB = 1 << 20
SCORED = {"echo": True, "logprobs": 20, "n": 16, "max_tokens": 1}
ENDLESS = {"prompt": "a", "max_tokens": 30000, "ignore_eos": True}


class Neighbours:
    """Each kind is a context, inside which its load is on the server. Leaving it ends the load."""

    def __init__(self, server, client, session):
        self.server, self.client, self.session = server, client, session

    def post(self, body, path="/v1/completions", **request):
        return self.session.post(self.server.api_url + path, json=body, **request)

    def oversized_reply(self):
        async def ask():
            async with self.post(SCORED | {"prompt": ["7" * 8000] * 6}) as response:
                assert response.status == 400, response.status
                assert "--max-reply-log-probs" in (await response.json())["error"]["message"]

        return _beside(ask())

    def large_reply(self, tokens=8000):
        async def ask():
            async with self.post(SCORED | {"prompt": [7] * tokens}) as response:
                assert response.status == 200, await response.text()
                # Parsing it would hold up the other clients in this process.
                assert (await response.read()).count(b'"top_logprobs"') == 16

        return _beside(ask())

    def costly_guides(self):
        async def ask(kind, guide):
            guided = {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
            error = await failure_of(self.client.generate("a", timeout=SECONDS, **guided))
            assert isinstance(error, InvalidRequest), repr(error)
            assert "too complex" in str(error), error

        def schema():  # a new one each time, as the server remembers those that it has tried
            patterns = {f"^{n}-.*x$": {} for n in range(1500)}
            return json.dumps({"title": uuid.uuid4().hex, "patternProperties": patterns})

        regexes = [f"(((a{{1000}}){{1000}}){{1000}}){{1000}}{uuid.uuid4().hex}" for _ in range(2)]
        return _beside(
            *(ask("json_schema", schema()) for _ in range(2)), *(ask("regex", x) for x in regexes)
        )

    def huge_prompts(self, count=24):
        async def ask():
            reply = await self.client.generate(" " * MIB, truncate=9, max_tokens=1, timeout=SECONDS)
            assert reply.prompt_tokens == 9

        return _beside(*(ask() for _ in range(count)))

    def many_streams(self, count=2000, **fields):
        return self._streams([fields] * count)

    def large_guides(self, count=12):
        """Each is within a guide's own limit, and together they are not."""
        regexes = [f"(a{{1000}}){{150}}{uuid.uuid4().hex}" for _ in range(count)]
        return self._streams([{"guided_regex": regex} for regex in regexes])

    def long_list(self, **fields):
        async def ask():
            async with self.post(ENDLESS | {"prompt": ["a"] * 256, "n": 16} | fields) as response:
                raise AssertionError(f"it ended, with {response.status}")

        return _until_left(ask())

    def long_list_of_beams(self):
        return self.long_list(use_beam_search=True)

    def replies_that_find_no_shared_memory(self):
        """For when /dev/shm is full. One outgrows it before `postprocessing`, and one in it."""

        async def ask(prompt, **options):
            options |= {"num_return_sequences": 16, "num_top_log_probs": 20, "ignore_eos": True}
            error = await failure_of(self.client.generate(prompt, timeout=SECONDS, **options))
            assert type(error) is NereidError, repr(error)
            assert "shared memory" in str(error), error

        return _beside(
            ask("a", max_tokens=400), ask([7] * 150, max_tokens=1, return_prompt_log_probs=True)
        )

    @asynccontextmanager
    async def _streams(self, requests):
        """Gives the statuses so far."""
        statuses = Counter()

        async def ask(fields):
            async with self.post(ENDLESS | {"stream": True} | fields) as response:
                statuses[response.status] += 1
                async for _ in response.content.iter_any():
                    pass

        async with _until_left(*map(ask, requests)):
            yield statuses
        assert statuses.keys() <= {200, 429}, statuses


@asynccontextmanager
async def neighbours_of(server):
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(AsyncClient(server.url))
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(SECONDS)
        )
        yield Neighbours(server, client, await stack.enter_async_context(session))


async def failure_of(call):
    try:
        await call
    except NereidError as error:
        return error
    return None


@asynccontextmanager
async def _beside(*calls):
    """Gives a future of the calls, and waits for it at the end."""
    together = asyncio.gather(*calls)
    try:
        yield together
        await together
    finally:
        together.cancel()


@asynccontextmanager
async def _until_left(*calls):
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        yield None
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    assert not (errors := [x for x in results if isinstance(x, Exception)]), errors[:3]
