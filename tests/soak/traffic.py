"""The kinds of request. Each checks its own answer, and raises `Down` for a clear outage."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager, suppress

import aiohttp
import grpc

from nereid_client import InvalidRequest, Unavailable, UnknownConversation, wire
from nereid_client.calls import STREAM, infer_methods
from nereid_client.errors import from_rpc

SECONDS = 120  # a request that takes longer has hung
LONG = 400  # tokens, for a request that is to be cancelled
BAD_OPTIONS = [
    {"top_p": 2},
    {"temperature": float("nan")},
    {"max_tokens": -1},
    {"stop_token_ids": [10**6]},
    {"beam_width": 10**6},
    {"guided_decoding_guide": "(", "guided_decoding_guide_type": "regex"},
]
BAD_BODIES = [b"{", b"[]", b"\xff\xfe", b'{"prompt": "a", "top_p": 7}', b'{"prompt": [[-5]]}']


class Down(Exception):
    """The server said that it could not serve, as it may after a kill."""


OUTAGES = (Down, Unavailable, UnknownConversation)


def expect(found, wanted):
    assert found == wanted, f"got {found!r:.300}, not {wanted!r:.300}"


class Traffic:
    def __init__(self, server, truth, client, session, choices):
        self._server, self._truth, self._choices = server, truth, choices
        self._client, self._session = client, session

    def choose(self):
        weights = {
            self.grpc_whole: 14,
            self.grpc_stream: 18,
            self.grpc_stop_word: 4,
            self.grpc_bad: 8,
            self.grpc_cancelled: 6,
            self.grpc_cancelled_unheard: 2,
            self.grpc_call_cancelled: 1,
            self.grpc_slow_reader: 1,
            self.grpc_conversation: 6,
            self.openai_whole: 8,
            self.openai_stream: 8,
            self.openai_chat: 8,
            self.tgi_stream: 5,
            self.gateway_bad: 6,
            self.gateway_cancelled: 5,
            self.gateway_slow_reader: 1,
        }
        return self._choices.choices(list(weights), list(weights.values()))[0]

    async def grpc_whole(self):
        case, count = self._pick(self._truth.plain + self._truth.chats)
        reply = await self._client.generate(case.prompt, **self._options(count))
        _check([reply], case, count)

    async def grpc_stream(self):
        case, count = self._pick(self._truth.plain + self._truth.chats)
        stream = self._client.stream(case.prompt, **self._options(count))
        _check([part async for part in stream], case, count)

    async def grpc_stop_word(self):
        case, count = self._pick(self._truth.plain)
        word = case.texts[count][-2:]
        stream = self._client.stream(case.prompt, stop_words=[word], **self._options(count))
        parts = [part async for part in stream]
        expect("".join(part.text for part in parts), case.texts[count].partition(word)[0])
        expect([part.finish_reason for part in parts if part.finish_reason], ["stop"])

    async def grpc_bad(self):
        options = self._choices.choice(BAD_OPTIONS)
        refusal = ""
        try:
            await self._client.generate("the sea", timeout=SECONDS, **options)
        except InvalidRequest as error:
            refusal = str(error)
        assert next(iter(options)) in refusal, f"the refusal of {options} was {refusal!r}"

    async def grpc_cancelled(self):
        case = self._choices.choice(self._truth.plain)
        async with aclosing(self._client.stream(case.prompt, **self._options(LONG))) as stream:
            first = (await anext(stream)).token_ids
        expect(first[: len(case.ids)], case.ids[: len(first)])

    async def grpc_cancelled_unheard(self):
        """At any point on its way, and with no stream that could show the client has left."""
        call = asyncio.create_task(self._client.generate("the sea", **self._options(LONG)))
        await asyncio.wait([call], timeout=self._choices.random() / 20)
        call.cancel()
        with suppress(asyncio.CancelledError):
            expect(len((await call).token_ids), LONG)

    async def grpc_call_cancelled(self):
        """As clients other than ours do it, with no key."""
        case = self._choices.choice(self._truth.plain)
        request = wire.make_request(case.prompt, self._options(LONG), stream=True)
        call = infer_methods(self._client._channel)[STREAM](request, timeout=SECONDS)
        try:
            first = wire.read_response(await call.read(), None).token_ids
        except grpc.RpcError as error:
            raise from_rpc(error, self._server.url) from None
        finally:
            call.cancel()
        expect(first[: len(case.ids)], case.ids[: len(first)])

    async def grpc_slow_reader(self):
        case, parts = self._choices.choice(self._truth.long), []
        async for part in self._client.stream(case.prompt, **self._options(len(case.ids))):
            parts.append(part)
            await asyncio.sleep(1 if len(parts) < 3 else 0)
        _check(parts, case, len(case.ids))

    async def grpc_conversation(self):
        async with self._client.conversation() as talk:
            for turn in self._choices.choice(self._truth.conversations):
                if self._choices.random() < 0.2:  # a dropped turn is left out of the history
                    async with aclosing(talk.stream("no", **self._options(LONG))) as dropped:
                        await anext(dropped)
                stream = talk.stream(turn.prompt[-1]["content"], **self._options(len(turn.ids)))
                _check([part async for part in stream], turn, len(turn.ids))

    async def openai_whole(self):
        case, count = self._pick(self._truth.plain)
        async with self._openai("completions", case, count) as response:
            reply = await response.json()
        expect(reply["choices"][0]["text"], case.texts[count])
        expect(reply["usage"]["completion_tokens"], count)

    async def openai_stream(self):
        await self._read_completion(*self._pick(self._truth.plain), pause=0)

    async def openai_chat(self):
        case, count = self._pick(self._truth.chats)
        async with self._openai("chat/completions", case, count, stream=True) as response:
            choices = _choices_of([event async for event in _events(response)])
        expect("".join(each["delta"].get("content") or "" for each in choices), case.texts[count])

    async def tgi_stream(self):
        case, count = self._pick(self._truth.plain)
        body = {"inputs": case.prompt, "parameters": {"max_new_tokens": count}}
        async with self._post("/generate_stream", json=body) as response:
            events = [event async for event in _events(response)]
        expect([event["token"]["id"] for event in events], case.ids[:count])
        texts = [event.get("generated_text") for event in events]
        expect(texts, [None] * (count - 1) + [case.texts[count]])

    async def gateway_bad(self):
        body, headers = self._choices.choice(BAD_BODIES), {"content-type": "application/json"}
        async with self._post("/v1/completions", 400, data=body, headers=headers) as response:
            assert (await response.json())["error"]["message"]

    async def gateway_cancelled(self):
        case = self._choices.choice(self._truth.plain)
        async with self._openai("completions", case, LONG, stream=True) as response:
            first = (await anext(_events(response)))["choices"][0]["text"]
            response.close()
        expect(first[: len(case.texts[-1])], case.texts[-1][: len(first)])

    async def gateway_slow_reader(self):
        case = self._choices.choice(self._truth.long)
        await self._read_completion(case, len(case.ids), pause=2)

    async def _read_completion(self, case, count, pause):
        async with self._openai("completions", case, count, stream=True) as response:
            await asyncio.sleep(pause)
            choices = _choices_of([event async for event in _events(response)])
        expect("".join(each["text"] for each in choices), case.texts[count])

    def _pick(self, cases):
        case = self._choices.choice(cases)
        return case, self._choices.randint(2, len(case.ids))

    def _options(self, count):
        # Half miss the prefix cache, so that its pages keep changing hands.
        salt = self._choices.choice([None, str(self._choices.random())])
        return {"max_tokens": count, "timeout": SECONDS, "cache_salt": salt}

    def _openai(self, route, case, count, stream=False):
        body = {"messages" if "chat" in route else "prompt": case.prompt, "stream": stream}
        return self._post(f"/v1/{route}", json=body | {"max_tokens": count, "temperature": 0})

    @asynccontextmanager
    async def _post(self, path, status=200, **request):
        timeout = aiohttp.ClientTimeout(SECONDS)
        url = self._server.api_url + path
        async with self._session.post(url, timeout=timeout, **request) as response:
            if response.status == 503:
                raise Down((await response.json())["error"])
            assert response.status == status, f"{response.status}: {await response.text()}"
            yield response


def _check(parts, case, count):
    expect([token for part in parts for token in part.token_ids], case.ids[:count])
    expect("".join(part.text for part in parts), case.texts[count])
    ends = [(part.is_last, part.finish_reason) for part in parts]
    expect(ends, [(False, "")] * (len(parts) - 1) + [(True, "length")])


async def _events(response):
    async for line in response.content:
        if data := line.removeprefix(b"data:").strip():
            event = None if data == b"[DONE]" else json.loads(data)
            if event and "error" in event:
                raise Down(event["error"])
            yield event


def _choices_of(events):
    expect([event is None for event in events], [False] * (len(events) - 1) + [True])
    choices = [choice for event in events[:-1] for choice in event["choices"]]
    expect([each["finish_reason"] for each in choices], [None] * (len(choices) - 1) + ["length"])
    return choices
