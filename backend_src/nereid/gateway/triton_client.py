"""The client as the gateway uses it: with a feed, and calls to single models."""

from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec

from nereid.gateway.feed import FeedReader
from nereid.gateway.inboxes import UnreadParts
from nereid.options import PromptOptions
from nereid_client import AsyncClient, InvalidRequest, Options, Prompt, wire
from nereid_client.aio import AsyncStream
from nereid_client.tensors import add_input, read_arrays

TIMEOUT_SECONDS = 60
PROBE_SECONDS = 1
# With any `truncate`, a prompt is tokenized even if it is far past the context.
ANY_LENGTH = {"truncate": 2**31 - 1}


def without_usual_special_tokens(prompts: Sequence[Prompt], options: Any) -> Any:
    """Unsets `add_special_tokens` if it changes nothing: an older model repository lacks it."""
    # By default text gets them and a chat does not. Token ids never do.
    changed_kind = "messages" if options.get("add_special_tokens") else "text_input"
    is_needed = changed_kind in map(wire.tensor_for, prompts)
    return options if is_needed else options | {"add_special_tokens": None}


class TritonClient(AsyncClient):
    def __init__(self, url: str, unread: UnreadParts, **options: Any) -> None:
        super().__init__(url, **options)
        self._feed: FeedReader | None = None
        self._unread = unread  # not the feed's own, since a slow client's parts outlast it

    async def tokenize(self, prompt: Prompt, options: dict[str, Any]) -> list[int]:
        """The ids that a request with these options would have."""
        options = without_usual_special_tokens([prompt], options)
        how: Any = {x: options.get(x) for x in (*PromptOptions.__struct_fields__, "images")}
        request = wire.make_request(prompt, how, False, "preprocessing")
        request.outputs.add(name="input_ids")
        try:
            ids: list[int] = read_arrays(await self._infer(request, None))["input_ids"][0].tolist()
        except InvalidRequest as error:
            if prompt != "" or "it is empty" not in str(error):
                raise
            return []
        return ids

    async def detokenize(self, ids: list[int]) -> str:
        """The text of a whole sequence, without special tokens."""
        request = wire.new_request("postprocessing", {})
        add_input(request, "token_ids", ids, "INT32", 1)
        return (await self._ask(request, {"timeout": TIMEOUT_SECONDS})).text

    async def add_to_metrics(self, counts: dict[str, int]) -> None:
        """Sends counts of failed requests, as the unused text of a request for the model card."""
        request = wire.make_request(
            msgspec.json.encode(counts).decode(), {}, False, "preprocessing"
        )
        request.outputs.add(name="model_card")
        await self._infer(request, TIMEOUT_SECONDS)

    async def probe(self) -> None:
        """Makes a cheap request, which queues behind the generations that were sent before."""
        async for _ in self._responses(wire.metadata_request("model_card"), PROBE_SECONDS):
            pass

    async def _send(self, request: Any, options: Options) -> AsyncStream:
        if not (self._feed and self._feed.is_open):
            self._feed = FeedReader(self._responses, self._calls.send_cancellation, self._unread)
        reply = self._feed.reply(request, partial(self._parts, options=options))
        async with aclosing(reply):
            async for part in reply:
                yield part
