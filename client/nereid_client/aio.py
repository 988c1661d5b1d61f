"""The asyncio client. Its methods are those of the blocking one."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from typing import Any, Self, Unpack

import grpc
from tritonclient.grpc import service_pb2_grpc

from nereid_client import embeddings, wire
from nereid_client.aio_calls import AsyncCalls
from nereid_client.calls import STREAM, UNARY
from nereid_client.connection import Tls, address_of, key_headers, open_channel
from nereid_client.errors import NereidError, Unavailable, from_message
from nereid_client.turns import CLOSE_SECONDS, ConversationState
from nereid_client.types import (
    Completion,
    Embedding,
    EmbeddingOptions,
    ModelCard,
    Options,
    Prompt,
    Token,
    Turn,
)

AsyncStream = AsyncGenerator[Completion, None]
# Reading a larger response would hold up the event loop. Only a request's first can be one.
LARGE_BYTES = 64 << 10


class AsyncClient:
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    def __init__(
        self,
        url: str = wire.DEFAULT_URL,
        credentials: grpc.ChannelCredentials | None = None,
        *,
        api_key: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        self.url = address_of(url)
        self._headers = key_headers(api_key)
        self._channel = open_channel(grpc.aio, url, credentials, tls)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._calls = AsyncCalls(self._channel, self.url, self._headers)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncStream:
        """Streams a reply's parts. Leaving the loop, or cancelling its task, cancels it."""
        return self._send(wire.make_request(prompt, options, stream=True), options)

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        return await self._ask(wire.make_request(prompt, options, stream=False), options)

    async def generate_many(
        self, prompts: Iterable[Prompt], *, concurrency: int = 64, **options: Unpack[Options]
    ) -> list[Completion | NereidError]:
        slots = asyncio.BoundedSemaphore(concurrency)

        async def attempt(prompt: Prompt) -> Completion | NereidError:
            async with slots:
                try:
                    return await self.generate(prompt, **options)
                except NereidError as error:
                    return error

        return await asyncio.gather(*map(attempt, wire.checked_prompts(prompts, concurrency)))

    async def embed(
        self, prompts: Iterable[Prompt], **options: Unpack[EmbeddingOptions]
    ) -> list[Embedding]:
        found: list[Embedding] = []
        for request in embeddings.requests_for(prompts, options):
            with embeddings.numbering_from(len(found)):
                found += embeddings.read(await self._infer(request, options.get("timeout")))
        return found

    async def update_weights(self, name: str, timeout: float | None = None) -> int:
        return wire.read_version(await self._infer(wire.update_request(name), timeout))

    async def load_lora(
        self, name: str, path: str, replace: bool = False, timeout: float | None = None
    ) -> None:
        await self._infer(wire.lora_request(name, path, replace), timeout)

    async def unload_lora(self, name: str, timeout: float | None = None) -> None:
        await self._infer(wire.lora_request(name, None), timeout)

    def conversation(self, system: str | None = None) -> "AsyncConversation":
        return AsyncConversation(self, system)

    async def describe(self, timeout: float | None = None) -> ModelCard:
        return wire.read_card(await self._infer(wire.metadata_request("model_card"), timeout))

    async def vocabulary(self, timeout: float | None = None) -> list[Token]:
        return wire.read_vocabulary(await self._infer(wire.metadata_request("vocabulary"), timeout))

    async def is_ready(self, timeout: float = 5, model: str | None = None) -> bool:
        ask = self._stub.ModelReady if model else self._stub.ServerReady
        with suppress(grpc.RpcError):
            answer = await ask(wire.ready_request(model), timeout=timeout, metadata=self._headers)
            return bool(answer.ready)
        return False

    async def close(self) -> None:
        try:
            await self._calls.close()
        finally:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _infer(self, request: Any, timeout: float | None) -> Any:
        responses = self._calls.responses(UNARY, request, wire.timeout_of({"timeout": timeout}))
        (response,) = [each async for each in responses]
        return response

    async def _ask(self, request: Any, options: Options) -> Completion:
        (reply,) = [part async for part in self._send(request, options)]
        return reply

    async def _send(self, request: Any, options: Options) -> AsyncStream:
        part = None
        async with aclosing(self._parts(request, options)) as parts:
            async for part in parts:
                yield part
        if not (part and part.is_last):
            raise Unavailable("the server ended the stream before the reply")

    async def _parts(self, request: Any, options: Options) -> AsyncStream:
        part = None
        async with aclosing(self._responses(request, wire.timeout_of(options))) as responses:
            async for response in responses:
                if part is None and response.ByteSize() > LARGE_BYTES:
                    yield (part := await asyncio.to_thread(wire.read_response, response, None))
                else:
                    yield (part := wire.read_response(response, part))

    async def _responses(
        self, request: Any, timeout: float | None = None
    ) -> AsyncGenerator[Any, None]:
        async with aclosing(self._calls.responses(STREAM, request, timeout)) as responses:
            async for response in responses:
                if response.error_message:
                    async for _ in responses:  # it has ended, and needs no cancelling
                        pass
                    raise from_message(response.error_message)
                yield response


class AsyncConversation:
    """`Conversation` for asyncio."""

    def __init__(self, client: AsyncClient, system: str | None) -> None:
        self._client = client
        self._state = ConversationState(system)

    async def stream(self, message: Turn, **options: Unpack[Options]) -> AsyncStream:
        request = self._state.request(message, options, stream=True)
        async with aclosing(self._client._send(request, options)) as parts:
            async for part in parts:
                yield self._state.note(part)

    async def generate(self, message: Turn, **options: Unpack[Options]) -> Completion:
        request = self._state.request(message, options, stream=False)
        return self._state.note(await self._client._ask(request, options))

    async def close(self) -> None:
        with suppress(NereidError):
            if request := self._state.closing_request():
                await self._client._ask(request, {"timeout": CLOSE_SECONDS})

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
