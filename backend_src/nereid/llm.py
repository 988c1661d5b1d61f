"""The engine in your own process, with no Triton."""

import uuid
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from nereid.declared import build
from nereid.engine.outputs import FinishReason, Output
from nereid.engine.startup import start_engine
from nereid.errors import InvalidRequest, NereidError, StartupError
from nereid.model.checkpoint import open_checkpoint
from nereid.options import Options
from nereid.settings import Settings
from nereid.text.excerpts import Excerpter
from nereid.text.prompts import check_messages
from nereid.text.tokenizer import Message

Prompt = str | list[Message] | list[int]


@dataclass(frozen=True)
class Completion:
    """A whole reply or, from `stream`, the part of one that is new."""

    text: str
    token_ids: list[int]
    log_probs: list[float]
    finish_reason: FinishReason
    cached_tokens: int


class LLM:
    """Takes the server's settings, and each request's options, as keywords. Not thread-safe.

    A prompt is text, chat messages or token ids.
    """

    def __init__(self, model: str | None = None, **settings: Any) -> None:
        checked = build(Settings, settings | ({"model": model} if model else {}), StartupError)
        self._engine = start_engine(checked, open_checkpoint(checked.model, checked.revision))
        # Streams may be read in any order, so a step's outputs wait here for their reader.
        self._inboxes: dict[str, deque[Output]] = {}

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        return self.generate_many([prompt], **options)[0]

    def generate_many(
        self, prompts: Iterable[Prompt | tuple[Prompt, dict[str, Any]]], **options: Any
    ) -> list[Completion]:
        """Runs the prompts as one batch. A (prompt, options) pair overrides the shared options."""
        if isinstance(prompts, str):
            raise InvalidRequest("prompts: expected a list of prompts, not one text")
        pairs = [item if isinstance(item, tuple) else (item, {}) for item in prompts]
        requests = [self._check(prompt, options | own) for prompt, own in pairs]
        replies = [Output("") for _ in requests]
        with closing(self._run(requests)) as outputs:
            for index, output in outputs:
                replies[index].absorb(output)
        return [self._completion(reply, self._excerpter()) for reply in replies]

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Completion, None, None]:
        """Leaving the loop cancels the request."""
        excerpter = self._excerpter()
        with closing(self._run([self._check(prompt, options)])) as outputs:
            for _, output in outputs:
                yield self._completion(output, excerpter)

    def _check(self, prompt: Any, values: dict[str, Any]) -> tuple[list[int], Options]:
        options = build(Options, values, InvalidRequest)
        if isinstance(prompt, list) and all(isinstance(token, int) for token in prompt):
            ids = prompt
        elif tokenizer := self._engine.tokenizer:
            ids = tokenizer.encode(prompt if isinstance(prompt, str) else check_messages(prompt))
        else:
            raise InvalidRequest("the model has no tokenizer, so a prompt must be token ids")
        # Now, so that a bad prompt is refused before work is spent on the others.
        self._engine.rules.apply(ids, options)
        return ids, options

    def _run(
        self, requests: list[tuple[list[int], Options]]
    ) -> Generator[tuple[int, Output], None, None]:
        unsent, unfinished = deque(enumerate(requests)), dict[str, int]()
        inbox: deque[Output] = deque()
        try:
            while unsent or unfinished:
                while unsent and not self._engine.full:
                    (index, request), request_id = unsent.popleft(), uuid.uuid4().hex
                    self._engine.submit(request_id, *request)
                    unfinished[request_id], self._inboxes[request_id] = index, inbox
                if not inbox:
                    for output in self._engine.step():
                        self._inboxes[output.request_id].append(output)
                    continue
                output = inbox.popleft()
                if output.error:
                    raise NereidError(output.error)
                yield unfinished[output.request_id], output
                if output.is_last:
                    del unfinished[output.request_id], self._inboxes[output.request_id]
        finally:
            for request_id in unfinished:
                self._engine.cancel(request_id)
                del self._inboxes[request_id]

    def _excerpter(self) -> Excerpter | None:
        return Excerpter(self._engine.tokenizer) if self._engine.tokenizer else None

    def _completion(self, output: Output, excerpter: Excerpter | None) -> Completion:
        text = ""
        if excerpter and (tokenizer := self._engine.tokenizer):
            text = excerpter.next(output.ids, output.held, output.is_last).text(tokenizer)
        return Completion(
            text, output.ids, output.log_probs, output.finish_reason, output.cached_tokens
        )
