"""The client as the gateway uses it: with a feed, and two more calls to `preprocessing`."""

from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec

from nereid.gateway.feed import Feed
from nereid_client import AsyncClient, Options, Prompt, wire
from nereid_client.aio import AsyncStream
from nereid_client.tensors import read_arrays

TIMEOUT_SECONDS = 60


class TritonClient(AsyncClient):
    _feed: Feed | None = None

    async def close(self) -> None:
        if self._feed:
            self._feed.close()
        await super().close()

    async def count_tokens(self, prompt: Prompt, truncate: int | None) -> int:
        request = wire.make_request(prompt, {"truncate": truncate}, False, "preprocessing")
        request.outputs.add(name="input_ids")
        return int(read_arrays(await self._infer(request, None))["input_ids"].size)

    async def add_to_metrics(self, counts: dict[str, int]) -> None:
        """They travel as the text of a request for the model's card, which needs none."""
        request = wire.make_request(
            msgspec.json.encode(counts).decode(), {}, False, "preprocessing"
        )
        request.outputs.add(name="model_card")
        await self._infer(request, TIMEOUT_SECONDS)

    async def _send(self, request: Any, options: Options) -> AsyncStream:
        if not (self._feed and self._feed.is_open):
            self._feed = Feed(self._responses)
        reply = self._feed.reply(request, partial(self._parts, options=options))
        async with aclosing(reply):
            async for part in reply:
                yield part
