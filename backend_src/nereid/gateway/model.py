"""The served model, as the gateway knows it through Triton."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from nereid.gateway.vocabulary import Vocabulary
from nereid.settings import Settings
from nereid_client import AsyncClient, Completion, ModelCard, NereidError, Prompt, Tls

# Triton may restart with another model, so the model card is cached only this long.
CARD_CACHE_SECONDS = 2
METADATA_TIMEOUT_SECONDS = 60
HEALTH_SECONDS = 5

Parts = AsyncGenerator[tuple[int, Completion], None]  # each with its prompt's index


def tls_of(settings: Settings) -> Tls | None:
    given = settings.triton_ca, settings.triton_name, settings.triton_cert, settings.triton_cert_key
    return Tls(*given) if any(given) else None


def guide(kind: str, value: str | dict[str, Any] | None) -> dict[str, Any]:
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": value}


def likeliest_first(replies: list[Completion]) -> list[Completion]:
    """Sorts by mean log probability. By the sum, the shortest reply would always win."""
    return sorted(replies, key=lambda reply: -sum(reply.log_probs) / (len(reply.log_probs) or 1))


class ServedModel:
    def __init__(self, client: AsyncClient) -> None:
        self.client = client
        self._card_time, self._digest = -math.inf, ""
        self._fetching = asyncio.Lock()

    async def card(self) -> ModelCard:
        if time.monotonic() - self._card_time > CARD_CACHE_SECONDS:
            self._card = await self.client.describe(METADATA_TIMEOUT_SECONDS)
            self._card_time = time.monotonic()
        return self._card

    async def vocabulary(self) -> Vocabulary:
        digest = (await self.card()).vocabulary_digest
        async with self._fetching:
            if digest != self._digest:
                self._vocabulary = Vocabulary(
                    await self.client.vocabulary(METADATA_TIMEOUT_SECONDS)
                )
                self._digest = digest
        return self._vocabulary

    async def is_serving(self) -> bool:
        # Unlike Triton's readiness, fetching the card proves that the key works and a stub lives.
        try:
            return (
                await self.client.is_ready(HEALTH_SECONDS)
                and await self.client.is_ready(HEALTH_SECONDS, "ensemble")
                and (await self.client.describe(HEALTH_SECONDS)).has_engine
            )
        except NereidError:
            return False

    async def generate(self, prompts: Sequence[Prompt], options: Any) -> list[list[Completion]]:
        """The sequences of each prompt. If one prompt fails, the others are cancelled."""
        calls = [asyncio.create_task(self.client.generate(each, **options)) for each in prompts]
        try:
            return [[reply, *reply.others] for reply in await asyncio.gather(*calls)]
        finally:
            for call in calls:
                call.cancel()

    async def stream(self, prompts: Sequence[Prompt], options: Any) -> Parts:
        streams = [self.client.stream(prompt, **options) for prompt in prompts]
        # A part is read only when the last was taken, so a slow reader piles nothing up here.
        if len(streams) == 1:
            async with aclosing(streams[0]) as parts:
                async for part in parts:
                    yield 0, part
            return
        ready: asyncio.Queue[tuple[int, Completion] | Exception | None] = asyncio.Queue(1)

        async def forward(prompt_index: int) -> None:
            try:
                async with aclosing(streams[prompt_index]) as parts:
                    async for part in parts:
                        await ready.put((prompt_index, part))
            except Exception as error:
                await ready.put(error)
            await ready.put(None)

        tasks = [asyncio.create_task(forward(prompt_index)) for prompt_index in range(len(streams))]
        try:
            for _ in tasks:
                while item := await ready.get():
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            for task in tasks:
                task.cancel()
