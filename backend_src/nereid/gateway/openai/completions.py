"""`/v1/completions`."""

from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

from nereid.gateway.bodies import read_as
from nereid.gateway.openai import models
from nereid.gateway.openai.fields import (
    ROUTER_DEFAULTS,
    SamplingRequest,
    TopLogProbsCount,
    prompts_in,
)
from nereid.gateway.openai.replies import FINISH_REASONS, ResponseBuilder, ResponseNames
from nereid.gateway.request_context import RequestContext
from nereid.gateway.vocabulary import IncrementalDetokenizer, Vocabulary, finite
from nereid_client import Completion

RESPONSE_NAMES = ResponseNames(
    "cmpl", "text_completion", "text_completion", has_prompt_in_choices=True
)
MAX_PROMPTS = 256
NO_OP_VALUES = {
    "suffix": ("",),
    "spaces_between_special_tokens": (True, False),
    **ROUTER_DEFAULTS,
}


class CompletionRequest(SamplingRequest, kw_only=True):
    prompt: str | list[Any]
    max_tokens: Annotated[int, Meta(ge=0)] | None = 16
    echo: bool = False
    logprobs: TopLogProbsCount | None = None


async def complete(context: RequestContext) -> Any:
    request = read_as(CompletionRequest, context.body, NO_OP_VALUES)
    prompts = prompts_in("prompt", request.prompt, MAX_PROMPTS)
    card = await models.find(context, request.model)
    options = request.options(card, request.logprobs)
    is_scored = request.logprobs is not None
    if request.echo and is_scored:
        options["return_prompt_log_probs"] = True
    needs_tokens = is_scored or (request.echo and not all(isinstance(x, str) for x in prompts))
    vocabulary = await context.model.vocabulary() if needs_tokens else Vocabulary([])
    scored_prompts: dict[int, Completion] = {}

    def new_choice(prompt_index: int) -> TextChoiceFormatter:
        prompt = prompts[prompt_index]
        text = (
            prompt if isinstance(prompt, str) else vocabulary.text(prompt if needs_tokens else ())
        )
        # Only a request's first response has the prompt's scores.
        return TextChoiceFormatter(
            request, vocabulary, text, lambda part: scored_prompts.setdefault(prompt_index, part)
        )

    replies = ResponseBuilder(context, request, RESPONSE_NAMES, card.name, request.logprobs)
    return await replies.answer(prompts, options, new_choice)


class TextChoiceFormatter:
    """Formats one sequence as a completion's choice, with any echo and log probabilities."""

    reasoning_tokens = 0

    def __init__(
        self,
        request: CompletionRequest,
        vocabulary: Vocabulary,
        prompt: str,
        first_of: Callable[[Completion], Completion],
    ) -> None:
        self._request, self._vocabulary, self._prompt = request, vocabulary, prompt
        self._first_of = first_of
        self._echo_pending = request.echo
        self._detokenizer, self._offset = IncrementalDetokenizer(vocabulary), len(prompt)

    def whole(self, reply: Completion) -> dict[str, Any]:
        text = self._prompt + reply.text if self._echo_pending else reply.text
        scores = None if self._request.logprobs is None else self._scores(reply)
        self._echo_pending = False
        return {
            "text": text,
            "logprobs": scores,
            "finish_reason": FINISH_REASONS[reply.finish_reason],
        }

    def deltas(self, part: Completion) -> list[dict[str, Any]]:
        delta = self.whole(part)
        return [delta] if self._request.return_token_ids or any(delta.values()) else []

    def _scores(self, part: Completion) -> dict[str, Any]:
        ids, offsets = part.token_ids, []
        log_probs: list[float | None] = [*part.log_probs]
        tops = part.top_log_probs[: len(ids)] or [{}] * len(ids)
        for token in ids:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.add(token))
        if self._echo_pending:
            first = self._first_of(part)
            ids, offsets = first.prompt_ids + ids, self._prompt_offsets(first.prompt_ids) + offsets
            log_probs = [None, *first.prompt_log_probs[1:], *log_probs]
            tops = (first.prompt_top_log_probs or [{}] * len(first.prompt_ids)) + tops
        return {
            "tokens": list(map(self._label, ids)),
            "token_logprobs": [x and finite(x) for x in log_probs],
            "top_logprobs": [
                None if log_prob is None else self._labelled(top | {token: log_prob})
                for token, log_prob, top in zip(ids, log_probs, tops, strict=True)
            ],
            "text_offset": offsets,
        }

    def _prompt_offsets(self, ids: list[int]) -> list[int]:
        """Where each prompt token starts in the prompt's text.

        Counted from the end, since the tokens may be truncated, or have a BOS or a first space that
        the text lacks.
        """
        detokenizer, offsets, at = IncrementalDetokenizer(self._vocabulary), [], len(self._prompt)
        for token, text in reversed([(token, detokenizer.add(token)) for token in ids]):
            name = self._vocabulary.label(token)
            is_written = self._vocabulary[token].is_special and self._prompt.endswith(name, 0, at)
            at = max(0, at - len(text) - len(name) * is_written)
            offsets.append(at)
        return offsets[::-1]

    def _labelled(self, top: dict[int, float]) -> dict[str, float]:
        labelled: dict[str, float] = {}
        for token, log_prob in top.items():  # the likeliest first, so it keeps a shared label
            labelled.setdefault(self._label(token), finite(log_prob))
        return labelled

    def _label(self, token: int) -> str:
        return self._request.label(self._vocabulary, token)
