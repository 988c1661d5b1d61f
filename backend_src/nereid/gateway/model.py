"""The served model, as the gateway knows it through Triton."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractContextManager, aclosing
from typing import Any

from nereid.gateway.admission import QueueLimit
from nereid.gateway.api_error import ApiError
from nereid.gateway.send_window import SendWindow
from nereid.gateway.triton_client import TritonClient, without_usual_special_tokens
from nereid.gateway.vocabulary import Vocabulary
from nereid.options import check_reply_size
from nereid.settings import Settings
from nereid_client import Completion, Embedding, ModelCard, NereidError, Prompt, Tls

# Triton may restart with another model, so the model card is cached only this long.
CARD_CACHE_SECONDS = 2
METADATA_TIMEOUT_SECONDS = 60
HEALTH_SECONDS = 5
# A shorter wait is not taken off a deadline, so that Triton's error quotes the caller's number.
LEAST_WAIT_MS = 50

IndexedParts = AsyncGenerator[tuple[int, Completion], None]  # each with its prompt's index


def tls_of(settings: Settings) -> Tls | None:
    given = settings.triton_ca, settings.triton_name, settings.triton_cert, settings.triton_cert_key
    return Tls(*given) if any(given) else None


def guide(kind: str, value: str | dict[str, Any] | None) -> dict[str, Any]:
    """Triton's options for guided decoding."""
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": value}


def likeliest_first(replies: list[Completion]) -> list[Completion]:
    """Sorts by mean log probability. By the sum, the shortest reply would always win."""
    return sorted(replies, key=lambda reply: -sum(reply.log_probs) / (len(reply.log_probs) or 1))


class ServedModel:
    def __init__(self, client: TritonClient, queue_limit: QueueLimit) -> None:
        self.client = client
        self._card_time, self._digest = -math.inf, ""
        self._fetching = asyncio.Lock()
        self._describing: asyncio.Task[None] | None = None
        self._vocabulary = Vocabulary([])
        self._queue_limit = queue_limit
        self._send_window = SendWindow(client.probe)

    async def card(self, max_age: float = CARD_CACHE_SECONDS) -> ModelCard:
        if time.monotonic() - self._card_time > max_age:
            # A burst of requests shares one task. A lock would release only one per loop turn.
            if not self._describing or self._describing.done():
                self._describing = asyncio.create_task(self._describe())
                # Its error counts as seen even if all who waited for it have left.
                self._describing.add_done_callback(lambda x: x.cancelled() or x.exception())
            await asyncio.shield(self._describing)
        return self._card

    async def _describe(self) -> None:
        self._card = await self.client.describe(METADATA_TIMEOUT_SECONDS)
        self._card_time = time.monotonic()

    async def vocabulary(self) -> Vocabulary:
        digest = (await self.card()).vocabulary_digest
        if digest == self._digest:
            return self._vocabulary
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

    async def embed(
        self, prompts: Sequence[Prompt], options: Any, arrived: float
    ) -> list[Embedding]:
        options = without_usual_special_tokens(prompts, options)
        with self._admitted(await self.card(), options):
            return await self.client.embed(prompts, **_with_time_left(options, arrived))

    async def run(
        self, prompts: Sequence[Prompt], options: Any, arrived: float, stream: bool
    ) -> IndexedParts:
        """The prompts' replies, in parts or each whole. If one fails, the rest are cancelled."""
        card, options = await self.card(), without_usual_special_tokens(prompts, options)
        if options.get("return_prompt_log_probs"):
            await self._check_prompt_scores(card, prompts, options)
        if len(prompts) == 1:
            return self._run_one(card, 0, prompts[0], options, arrived, stream)
        return self._run_list(card, prompts, options, arrived, stream)

    async def _run_one(
        self,
        card: ModelCard,
        index: int,
        prompt: Prompt,
        options: Any,
        arrived: float,
        stream: bool,
    ) -> IndexedParts:
        with self._admitted(card, options):
            await self._wait_for_turn(options, arrived)
            options = _with_time_left(options, arrived)
            if stream:
                # A part is read only when the last was taken, so a slow reader piles nothing up.
                async with aclosing(self.client.stream(prompt, **options)) as parts:
                    async for part in parts:
                        yield index, part
                return
            reply = await self.client.generate(prompt, **options)
        yield index, reply

    async def _run_list(
        self, card: ModelCard, prompts: Sequence[Prompt], options: Any, arrived: float, stream: bool
    ) -> IndexedParts:
        """Sends enough prompts at a time to fill the batch, and one more to wait in the queue."""
        ready: asyncio.Queue[tuple[int, Completion] | Exception | None] = asyncio.Queue(1)
        unsent = enumerate(prompts)

        async def forward() -> None:
            try:
                for index, prompt in unsent:
                    own = self._run_one(card, index, prompt, options, arrived, stream)
                    async with aclosing(own) as parts:
                        async for part in parts:
                            await ready.put(part)
            except Exception as error:
                await ready.put(error)
            await ready.put(None)

        sequences = max(options.get("beam_width") or 1, options.get("num_return_sequences") or 1)
        width = min(card.max_sequences // sequences + 1, card.max_requests, len(prompts))
        tasks = [asyncio.create_task(forward()) for _ in range(width)]
        try:
            for _ in tasks:
                while item := await ready.get():
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            for task in tasks:
                task.cancel()

    def _admitted(self, card: ModelCard, options: Any) -> AbstractContextManager[None]:
        return self._queue_limit.admitting(options.get("priority") or 0, card.max_requests)

    async def _wait_for_turn(self, options: Any, arrived: float) -> None:
        limit = _deadline_ms(options)
        seconds_left = arrived + limit / 1000 - time.monotonic() if limit else None
        try:
            async with asyncio.timeout(seconds_left):
                await self._send_window.wait_for_turn(options.get("priority") or 0)
        except TimeoutError:
            raise _past_deadline(limit) from None

    async def _check_prompt_scores(
        self, card: ModelCard, prompts: Sequence[Prompt], options: Any
    ) -> None:
        """Refuses prompts whose log probabilities would be over a reply's limit."""
        per_token = options["num_return_sequences"] * (1 + (options["num_top_log_probs"] or 0))
        if per_token * sum(map(_max_token_count, prompts)) <= card.max_reply_log_probs:
            return
        tokens = 0
        for prompt in prompts:
            tokens += len(await self.client.tokenize(prompt, options))
            check_reply_size(tokens * per_token, card.max_reply_log_probs)


def _max_token_count(prompt: Prompt) -> float:
    """An upper bound that needs no tokenizing. A chat has none, as its template adds text."""
    if isinstance(prompt, str):
        return len(prompt.encode()) + 2  # a token for each byte, a BOS and an EOS
    return len(prompt) if isinstance(prompt[0], int) else math.inf


def _with_time_left(options: Any, arrived: float) -> Any:
    """Takes the time spent in the gateway off the deadline."""
    limit, waited = _deadline_ms(options), int(1000 * (time.monotonic() - arrived))
    if not limit or waited < LEAST_WAIT_MS:
        return options
    if waited >= limit:
        raise _past_deadline(limit)
    return options | {"deadline_ms": limit - waited}


def _deadline_ms(options: Any) -> int:
    """0 if there is none, or if it is out of range, which is refused when it is sent."""
    limit: int = options.get("deadline_ms") or 0
    return limit if 0 < limit < 2**31 else 0


def _past_deadline(limit: int) -> ApiError:
    message = f"deadline_ms: the request did not end within {limit} ms"
    return ApiError(message, 504, "deadline_exceeded")
