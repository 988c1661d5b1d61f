"""Runs a request for either kind of completion, streamed or not, and counts its tokens."""

import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, Protocol

from nereid.gateway.exchange import Events, Exchange
from nereid.gateway.model import likeliest_first
from nereid.gateway.openai.fields import Sampled
from nereid.gateway.vocabulary import Vocabulary
from nereid_client import Completion, Prompt

FINISH_REASONS = {"": None, "length": "length", "eos": "stop", "stop": "stop"}


class Choice(Protocol):
    """Words one sequence."""

    def whole(self, reply: Completion) -> dict[str, Any]: ...

    def deltas(self, part: Completion) -> list[dict[str, Any]]: ...


class Kind(NamedTuple):
    prefix: str
    whole: str
    chunk: str


class Usage:
    def __init__(self) -> None:
        self._prompts: dict[int, tuple[int, int]] = {}
        self._made = 0

    def add(self, place: int, part: Completion) -> None:
        self._made += len(part.token_ids)
        if part.prompt_tokens:
            self._prompts[place] = part.prompt_tokens, part.cached_tokens

    def report(self) -> dict[str, Any]:
        read, cached = map(sum, zip((0, 0), *self._prompts.values(), strict=True))
        return {
            "prompt_tokens": read,
            "completion_tokens": self._made,
            "total_tokens": read + self._made,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class Replies:
    def __init__(self, exchange: Exchange, request: Sampled, kind: Kind, model_name: str) -> None:
        self._exchange, self._request, self._kind = exchange, request, kind
        self._usage = Usage()
        self._ids: dict[tuple[int, int], list[int]] = {}
        self._vocabulary: Vocabulary | None = None
        self._head = {
            "id": f"{kind.prefix}-{exchange.id}",
            "object": kind.chunk if request.stream else kind.whole,
            "created": int(time.time()),
            "model": model_name,
        }

    async def answer(
        self,
        prompts: Sequence[Prompt],
        options: dict[str, Any],
        new_choice: Callable[[int], Choice],
    ) -> Any:
        """`new_choice` gets the place of the choice's prompt."""
        request, options = self._request, options | self._exchange.tracing
        if request.max_tokens == 0:  # the engine makes at least one, which is then left out
            options["max_tokens"] = 1
        if request.include_stop_str_in_output:
            self._vocabulary = await self._exchange.model.vocabulary()
        if request.stream:
            return self._stream(prompts, options, new_choice)
        choices: list[dict[str, Any]] = []
        for place, replies in enumerate(await self._exchange.model.generate(prompts, options)):
            replies = [self._take(place, reply) for reply in replies]
            if request.discards_samples:
                replies = likeliest_first(replies)[: request.n]
            for index, reply in enumerate(replies, place * request.n):
                choices.append({"index": index} | new_choice(place).whole(reply))
        return self._head | {"choices": choices, "usage": self._usage.report()}

    async def _stream(
        self,
        prompts: Sequence[Prompt],
        options: dict[str, Any],
        new_choice: Callable[[int], Choice],
    ) -> Events:
        count, wanted = self._request.n, self._request.stream_options
        choice_at = cache(lambda index: new_choice(index // count))
        head = self._head | ({"usage": None} if wanted.include_usage else {})
        async with aclosing(self._exchange.model.stream(prompts, options)) as parts:
            async for place, part in parts:
                index = place * count + part.index
                deltas = choice_at(index).deltas(self._take(place, part))
                if wanted.continuous_usage_stats:
                    head["usage"] = self._usage.report()
                if deltas:
                    yield [head | {"choices": [{"index": index} | delta]} for delta in deltas]
        usage = self._head | {"choices": [], "usage": self._usage.report()}
        yield [usage, b"[DONE]"] if wanted.include_usage else [b"[DONE]"]

    def _take(self, place: int, part: Completion) -> Completion:
        if self._request.max_tokens == 0:
            part = replace(part, text="", token_ids=[], log_probs=[], finish_reason="length")
        self._usage.add(place, part)
        if self._vocabulary:
            ids = self._ids.setdefault((place, part.index), [])
            ids += part.token_ids
            if part.finish_reason == "stop":
                return replace(part, text=part.text + self._stop_text(self._vocabulary, ids))
        return part

    def _stop_text(self, vocabulary: Vocabulary, ids: list[int]) -> str:
        """The stop token's text, or the first stop word that the last token completed."""
        if ids[-1] in (self._request.stop_token_ids or ()):
            return vocabulary.text(ids[-1:])
        text, known = vocabulary.data(ids), len(vocabulary.data(ids[:-1]))
        ends = [
            (at + len(word), at, word)
            for word in map(str.encode, filter(None, self._request.stop_words or ()))
            if (at := text.find(word, max(0, known - len(word) + 1))) >= 0
        ]
        return min(ends)[2].decode() if ends else ""
