"""Runs a request for either kind of completion, streamed or not, and counts its tokens."""

import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import msgspec

from nereid.gateway import large_replies
from nereid.gateway.model import IndexedParts, likeliest_first
from nereid.gateway.openai.fields import SamplingRequest
from nereid.gateway.openai.prompt_scores import prompt_log_probs, with_fewer_alternatives
from nereid.gateway.request_context import Events, RequestContext
from nereid.gateway.vocabulary import Vocabulary
from nereid.options import check_reply_size
from nereid_client import Completion, Prompt

FINISH_REASONS = {
    "": None,
    "length": "length",
    "eos": "stop",
    "stop": "stop",
    "calls": "tool_calls",
}


class ChoiceFormatter(Protocol):
    """Formats one sequence as an element of `choices`, whole or as a stream's deltas."""

    @property
    def reasoning_tokens(self) -> int: ...

    def whole(self, reply: Completion) -> dict[str, Any]: ...

    def deltas(self, part: Completion) -> list[dict[str, Any]]: ...


class ResponseNames(NamedTuple):
    """A route's prefix for ids, and its `object` for a whole response and for a chunk."""

    prefix: str
    whole: str
    chunk: str
    has_prompt_in_choices: bool = False  # whether fields about the prompt go in each choice


class UsageCounter:
    def __init__(self) -> None:
        self._prompts: dict[int, tuple[int, int]] = {}
        self._completion_tokens = 0
        self.reasoning_tokens: dict[int, int] = {}  # by choice

    def add(self, prompt_index: int, part: Completion) -> None:
        self._completion_tokens += len(part.token_ids)
        if part.prompt_tokens:
            self._prompts[prompt_index] = part.prompt_tokens, part.cached_tokens

    def report(self) -> dict[str, Any]:
        read, cached = map(sum, zip((0, 0), *self._prompts.values(), strict=True))
        return {
            "prompt_tokens": read,
            "completion_tokens": self._completion_tokens,
            "total_tokens": read + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": sum(self.reasoning_tokens.values())},
        }


class ResponseBuilder:
    def __init__(
        self,
        context: RequestContext,
        request: SamplingRequest,
        names: ResponseNames,
        model_name: str,
        top_count: int | None,
    ) -> None:
        """`top_count` is how many of the likeliest tokens a choice shows at each place."""
        self._context, self._request, self._names = context, request, names
        self._usage = UsageCounter()
        self._ids: dict[tuple[int, int], list[int]] = {}
        self._vocabulary, self._top_count = Vocabulary([]), top_count or 0
        self._prompt_fields: list[dict[str, Any]] = []  # each prompt's ids and scores, if asked
        self._head = {
            "id": f"{names.prefix}-{context.id}",
            "object": names.chunk if request.stream else names.whole,
            "created": int(time.time()),
            "model": model_name,
        }

    async def answer(
        self,
        prompts: Sequence[Prompt],
        options: dict[str, Any],
        new_choice: Callable[[int], ChoiceFormatter],
    ) -> Any:
        """The response's body, or its events. `new_choice` gets the index of a choice's prompt."""
        request, options = self._request, options | self._context.common_options
        if request.max_tokens == 0:  # the engine makes at least one, which is then left out
            options["max_tokens"] = 1
        model = self._context.model
        if request.include_stop_str_in_output or request.prompt_logprobs is not None:
            self._vocabulary = await model.vocabulary()
        self._prompt_fields = [
            {"prompt_token_ids": await model.client.tokenize(prompt, options)}
            if request.return_token_ids
            else {}
            for prompt in prompts
        ]
        parts = await model.run(prompts, options, self._context.arrived, request.stream)
        if request.stream:
            return self._stream(parts, new_choice)
        return await self._whole(parts, new_choice, (await model.card()).max_reply_log_probs)

    async def _whole(
        self, parts: IndexedParts, new_choice: Callable[[int], ChoiceFormatter], max_log_probs: int
    ) -> Any:
        request, log_probs = self._request, 0
        choices: dict[int, msgspec.Raw] = {}  # encoded, which takes a fraction of the memory

        def encode(prompt_index: int, index: int, reply: Completion) -> msgspec.Raw:
            formatter = new_choice(prompt_index)
            choice = {"index": index} | formatter.whole(reply) | self._ids_of(reply)
            if self._names.has_prompt_in_choices:
                choice |= self._prompt_fields[prompt_index]
            self._usage.reasoning_tokens[index] = formatter.reasoning_tokens
            return msgspec.Raw(msgspec.json.encode(choice))

        async with aclosing(parts):
            async for prompt_index, first in parts:
                replies = [first, *first.others]
                if request.prompt_logprobs is not None:
                    scoring = partial(self._take_prompt_scores, prompt_index, replies)
                    replies = await large_replies.build(
                        large_replies.count_log_probs(replies), scoring
                    )
                replies = [self._record_part(prompt_index, x) for x in replies]
                if request.discards_samples:
                    replies = likeliest_first(replies)[: request.n]
                size = large_replies.count_log_probs(replies)
                check_reply_size(log_probs := log_probs + size, max_log_probs)
                for index, reply in enumerate(replies, prompt_index * request.n):
                    work = partial(encode, prompt_index, index, reply)
                    choices[index] = await large_replies.build(size, work)
        ordered = [choices[index] for index in sorted(choices)]
        prompt_fields = {} if self._names.has_prompt_in_choices else self._prompt_fields[0]
        return self._head | {"choices": ordered, "usage": self._usage.report()} | prompt_fields

    async def _stream(
        self, parts: IndexedParts, new_choice: Callable[[int], ChoiceFormatter]
    ) -> Events:
        count, wanted = self._request.n, self._request.stream_options
        choices: dict[int, ChoiceFormatter] = {}
        echoed: dict[int, int] = {}  # each prompt's log probabilities, which open all its choices
        head = self._head | ({"usage": None} if wanted.include_usage else {})
        async with aclosing(parts):
            async for prompt_index, part in parts:
                index = prompt_index * count + part.index
                part = self._record_part(prompt_index, part)
                prompt_fields = {}
                if choice := choices.get(index):
                    deltas = choice.deltas(part)
                else:
                    choice = choices[index] = new_choice(prompt_index)
                    size = echoed.setdefault(prompt_index, large_replies.count_log_probs([part]))
                    deltas = await large_replies.build(size, partial(choice.deltas, part))
                    prompt_fields = self._prompt_fields[prompt_index]
                self._usage.reasoning_tokens[index] = choice.reasoning_tokens
                if wanted.continuous_usage_stats:
                    head["usage"] = self._usage.report()
                if deltas:
                    deltas[-1] |= self._ids_of(part)
                    chunks: list[Any] = [head | {"choices": [{"index": index} | x]} for x in deltas]
                    is_in_choice = self._names.has_prompt_in_choices
                    (chunks[0]["choices"][0] if is_in_choice else chunks[0]).update(prompt_fields)
                    yield chunks
        usage = self._head | {"choices": [], "usage": self._usage.report()}
        yield [usage, b"[DONE]"] if wanted.include_usage else [b"[DONE]"]

    def _ids_of(self, part: Completion) -> dict[str, Any]:
        return {"token_ids": part.token_ids} if self._request.return_token_ids else {}

    def _take_prompt_scores(self, prompt_index: int, replies: list[Completion]) -> list[Completion]:
        scores = prompt_log_probs(replies[0], self._request.prompt_logprobs or 0, self._vocabulary)
        self._prompt_fields[prompt_index]["prompt_logprobs"] = msgspec.Raw(
            msgspec.json.encode(scores)
        )
        return [with_fewer_alternatives(reply, self._top_count) for reply in replies]

    def _record_part(self, prompt_index: int, part: Completion) -> Completion:
        if self._request.max_tokens == 0:
            part = replace(part, text="", token_ids=[], log_probs=[], finish_reason="length")
        self._usage.add(prompt_index, part)
        if self._request.include_stop_str_in_output:
            ids = self._ids.setdefault((prompt_index, part.index), [])
            ids += part.token_ids
            if part.finish_reason == "stop":
                return replace(part, text=part.text + self._stop_text(self._vocabulary, ids))
        return part

    def _stop_text(self, vocabulary: Vocabulary, ids: list[int]) -> str:
        """The stop token's text, or the first stop word that the last token completed."""
        if ids[-1] in (self._request.stop_token_ids or ()):
            return vocabulary.text(ids[-1:])
        return vocabulary.stop_word(ids, self._request.stop_words or ()) or ""
