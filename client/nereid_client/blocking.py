"""The blocking client."""

import sys
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, Self, Unpack

import grpc
from tritonclient.grpc import service_pb2_grpc

from nereid_client import embeddings, wire
from nereid_client.blocking_calls import BlockingCalls, Group
from nereid_client.calls import STREAM, UNARY
from nereid_client.connection import Tls, address_of, key_headers, open_channel
from nereid_client.errors import NereidError, Unavailable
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

Stream = Generator[Completion, None, None]


class Client:
    """One connection, which any number of threads may share."""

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
        self._channel = open_channel(grpc, url, credentials, tls)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._calls = BlockingCalls(self._channel, self.url, self._headers)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Streams a reply's parts. Leaving the loop cancels the request.

        Text or ids are continued, and messages go through the chat template.
        """
        return self._send(wire.make_request(prompt, options, stream=True), options)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Waits for the whole reply. Any further sequences are in its `others`."""
        (reply,) = self._send(wire.make_request(prompt, options, stream=False), options)
        return reply

    def generate_many(
        self, prompts: Iterable[Prompt], *, concurrency: int = 64, **options: Unpack[Options]
    ) -> list[Completion | NereidError]:
        """The replies in the prompts' order. A request that fails gives its error in its place."""

        def attempt(prompt: Prompt) -> Completion | NereidError:
            try:
                (reply,) = self._send(wire.make_request(prompt, options, False), options, group)
            except NereidError as error:
                return error
            return reply

        prompts = wire.checked_prompts(prompts, concurrency)
        pool, group = ThreadPoolExecutor(concurrency), Group()
        try:
            return list(pool.map(attempt, prompts))
        finally:  # after Ctrl-C, nothing should go on generating
            pool.shutdown(wait=False, cancel_futures=True)
            self._calls.give_up_group(group)

    def embed(
        self, prompts: Iterable[Prompt], **options: Unpack[EmbeddingOptions]
    ) -> list[Embedding]:
        """An embedding for each prompt. They go in batches, and `timeout` is for each batch."""
        found: list[Embedding] = []
        for request in embeddings.requests_for(prompts, options):
            with embeddings.numbering_from(len(found)):
                found += embeddings.read(self._infer(request, options.get("timeout")))
        return found

    def update_weights(self, name: str, timeout: float | None = None) -> int:
        """Swaps in a checkpoint from the server's --update-dir, and gives the new version."""
        return wire.read_version(self._infer(wire.update_request(name), timeout))

    def load_lora(
        self, name: str, path: str, replace: bool = False, timeout: float | None = None
    ) -> None:
        """Adds a LoRA adapter from the server's --lora-dir. To take a used name, set `replace`."""
        self._infer(wire.lora_request(name, path, replace), timeout)

    def unload_lora(self, name: str, timeout: float | None = None) -> None:
        """Removes a LoRA adapter. Requests that the server has already taken still finish on it."""
        self._infer(wire.lora_request(name, None), timeout)

    def conversation(self, system: str | None = None) -> "Conversation":
        """Starts a chat whose history the server keeps."""
        return Conversation(self, system)

    def describe(self, timeout: float | None = None) -> ModelCard:
        """The served model's name, limits and chat format."""
        return wire.read_card(self._infer(wire.metadata_request("model_card"), timeout))

    def vocabulary(self, timeout: float | None = None) -> list[Token]:
        """Every token, by id."""
        return wire.read_vocabulary(self._infer(wire.metadata_request("vocabulary"), timeout))

    def is_ready(self, timeout: float = 5, model: str | None = None) -> bool:
        """Whether the server is ready or, given `model`, whether that Triton model is."""
        ask = self._stub.ModelReady if model else self._stub.ServerReady
        with suppress(grpc.RpcError):
            return bool(ask(wire.ready_request(model), timeout, self._headers).ready)
        return False

    def close(self) -> None:
        if sys.is_finalizing():  # gRPC's threads no longer run, so this would wait for ever
            return
        try:
            self._calls.close()
        finally:
            self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _infer(self, request: Any, timeout: float | None) -> Any:
        (response,) = self._calls.responses(UNARY, request, wire.timeout_of({"timeout": timeout}))
        return response

    def _send(self, request: Any, options: Options, group: Group | None = None) -> Stream:
        part, timeout = None, wire.timeout_of(options)
        with closing(self._calls.responses(STREAM, request, timeout, group)) as responses:
            for response in responses:
                if response.error_message:
                    list(responses)  # it has ended, and needs no cancelling
                yield (part := wire.read_response(response, part))
        if not (part and part.is_last):
            raise Unavailable("the server ended the stream before the reply")


class Conversation:
    """A chat whose history the server keeps. Take one turn at a time; a failed one is left out."""

    def __init__(self, client: Client, system: str | None) -> None:
        self._client = client
        self._state = ConversationState(system)

    def stream(self, message: Turn, **options: Unpack[Options]) -> Stream:
        request = self._state.request(message, options, stream=True)
        return (self._state.note(part) for part in self._client._send(request, options))

    def generate(self, message: Turn, **options: Unpack[Options]) -> Completion:
        (reply,) = self._client._send(self._state.request(message, options, stream=False), options)
        return self._state.note(reply)

    def close(self) -> None:
        # If this fails, the server drops the conversation when it has been idle.
        with suppress(NereidError):
            if not sys.is_finalizing() and (request := self._state.closing_request()):
                list(self._client._send(request, {"timeout": CLOSE_SECONDS}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
