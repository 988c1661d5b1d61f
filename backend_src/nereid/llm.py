"""The engine in your own process, with no Triton."""

import json
import os
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nereid.declared import build
from nereid.engine.lora.adapter import FILES, LoraAdapter
from nereid.engine.lora.catalog import blaming_adapter
from nereid.engine.outputs import Details, FinishReason, Output, gather
from nereid.engine.startup import start_engine
from nereid.errors import InvalidRequest, NereidError, StartupError
from nereid.model.checkpoint import open_model
from nereid.model.hub import fetch
from nereid.options import EmbeddingOptions, Options, PromptOptions
from nereid.settings import Settings
from nereid.text.excerpts import Excerpter
from nereid.text.images import read_images
from nereid.text.prompts import check_messages, check_size
from nereid.text.template import Message
from nereid_client.images import take_images

Prompt = str | list[Message] | list[int]
Prompts = Iterable[Prompt | tuple[Prompt, dict[str, Any]]]


class _Submission(NamedTuple):
    start: Callable[[str], None]  # hands the engine a request, under this id
    priority: int = 0


@dataclass(frozen=True)
class Completion:
    """A whole reply or, from `stream`, the part of one that is new."""

    text: str
    token_ids: list[int]
    log_probs: list[float]
    finish_reason: FinishReason
    cached_tokens: int
    index: int  # which of the request's sequences
    beam_score: float | None
    top_log_probs: list[dict[int, float]]
    prompt_log_probs: list[float]
    prompt_top_log_probs: list[dict[int, float]]
    details: Details | None  # when the request ends
    weights_version: int
    others: list["Completion"] = field(default_factory=list)  # the sequences after the first


class LLM:
    """Takes the server's settings, and each request's options, as keywords. Not thread-safe.

    A prompt is text, chat messages or token ids. `images` is a list of files' bytes, paths, data
    URLs or Pillow images.
    """

    def __init__(self, model: str | None = None, **settings: Any) -> None:
        if isinstance(adapters := settings.get("lora"), Mapping):
            settings["lora"] = [f"{name}={path}" for name, path in adapters.items()]
        checked = build(Settings, settings | ({"model": model} if model else {}), StartupError)
        if checked.replicas > 1:
            raise StartupError("replicas: only a server can have more than one")
        self._engine = start_engine(checked, open_model(checked))
        self._settings = checked
        # Streams may be read in any order, so a step's outputs wait here for their reader.
        self._inboxes: dict[str, deque[Output]] = {}

    def generate(self, prompt: Prompt, **options: Any) -> Completion:
        return self.generate_many([prompt], **options)[0]

    def generate_many(self, prompts: Prompts, **options: Any) -> list[Completion]:
        """Runs the prompts as one batch. A (prompt, options) pair overrides the shared options."""
        requests = [self._check(prompt, options | own) for prompt, own in _with_options(prompts)]
        replies: list[dict[int, Output]] = [{} for _ in requests]
        with closing(self._run(requests)) as outputs:
            for index, output in outputs:
                gather(replies[index], output)
        return [self._whole(reply) for reply in replies]

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Completion, None, None]:
        """Yields the reply in parts, as it is made. Leaving the loop cancels the request."""
        excerpters: dict[int, Excerpter] = {}
        with closing(self._run([self._check(prompt, options)])) as outputs:
            for _, output in outputs:
                if (tokenizer := self._engine.tokenizer) and output.index not in excerpters:
                    excerpters[output.index] = Excerpter(tokenizer)
                yield self._completion(output, excerpters.get(output.index))

    def embed(self, prompts: Prompts, **options: Any) -> NDArray[np.float32]:
        """Returns a row for each prompt. The options are those of an embedding and of a prompt."""
        requests = [self._check(p, options | own, embeds=True) for p, own in _with_options(prompts)]
        with closing(self._run(requests)) as outputs:
            vectors = {index: np.frombuffer(each.embedding, np.float32) for index, each in outputs}
        return np.array([vectors[index] for index in range(len(requests))], np.float32)

    def update_weights(self, weights: str | os.PathLike[str] | Mapping[str, Tensor]) -> int:
        """Loads a checkpoint or named tensors once open streams end. Returns the new version."""
        if not isinstance(weights, str | os.PathLike | Mapping):
            raise InvalidRequest(
                f"weights: expected a path or a dict, not {type(weights).__name__}"
            )
        given = dict(weights) if isinstance(weights, Mapping) else os.fspath(weights)
        ((_, output),) = self._run([_Submission(partial(self._engine.update, weights=given))])
        return output.weights_version

    @property
    def loras(self) -> list[str]:
        """The adapters that `lora_name` may choose."""
        return list(self._engine.validator.loras.adapters)

    def load_lora(self, name: str, path: str | os.PathLike[str], replace: bool = False) -> None:
        """Adds an adapter from a folder or the hub. Open streams keep the one that it replaces."""
        if not self._settings.takes_later_loras:
            raise InvalidRequest("there is no room for further adapters; set max_lora_rank")
        with blaming_adapter(name):
            adapter = LoraAdapter.of(name, fetch(os.fspath(path), None, FILES))
        catalog = self._engine.validator.loras
        adapters = catalog.with_added(adapter, replace)
        self._engine.lora_slots.check(adapter)
        catalog.replace_all(adapters)

    def unload_lora(self, name: str) -> None:
        catalog = self._engine.validator.loras
        catalog.replace_all(catalog.without(name))

    def _check(self, prompt: Any, values: dict[str, Any], embeds: bool = False) -> _Submission:
        values = {name: value for name, value in values.items() if value is not None}
        try:
            prompt, sent = take_images(prompt, values.pop("images", None))
        except (OSError, TypeError) as cause:
            raise InvalidRequest(f"images: {cause}") from None
        images = read_images(sent, self._settings)
        values = {name: _as_sent(name, value) for name, value in values.items()}
        of_prompt = {n: values.pop(n) for n in PromptOptions.__struct_fields__ if n in values}
        how = build(PromptOptions, of_prompt, InvalidRequest)
        if images and embeds:
            raise InvalidRequest("images: they cannot be embedded")
        if isinstance(prompt, list) and all(isinstance(token, int) for token in prompt):
            if name := next(iter(of_prompt), None):
                raise InvalidRequest(f"{name}: it does not apply to a prompt of token ids")
            ids = prompt
        elif tokenizer := self._engine.tokenizer:
            checked = prompt if isinstance(prompt, str) else check_messages(prompt)
            check_size("the prompt", _size(checked), self._settings.max_prompt_bytes)
            ids = tokenizer.encode(checked, how, images)
        else:
            raise InvalidRequest("the model has no tokenizer, so a prompt must be token ids")
        # Validated now, so that a bad prompt is refused before work is spent on the others.
        validator = self._engine.validator
        if embeds:
            request = validator.apply_to_embedding(
                ids, build(EmbeddingOptions, values, InvalidRequest)
            )
        else:
            request = validator.apply(ids, build(Options, values, InvalidRequest), images)
        return _Submission(partial(self._engine.accept, request=request), request.options.priority)

    def _run(self, submissions: list[_Submission]) -> Generator[tuple[int, Output], None, None]:
        # There may be more than the engine's queue holds.
        unsent = deque(sorted(enumerate(submissions), key=lambda pair: pair[1].priority))
        unfinished: dict[str, int] = {}
        inbox: deque[Output] = deque()
        try:
            while unsent or unfinished:
                while unsent and not self._engine.full:
                    (index, submission), request_id = unsent.popleft(), uuid.uuid4().hex
                    submission.start(request_id)
                    unfinished[request_id], self._inboxes[request_id] = index, inbox
                if not inbox:
                    for output in self._engine.step():
                        self._inboxes[output.request_id].append(output)
                    continue
                output = inbox.popleft()
                if output.error:
                    kinds = {kind.code: kind for kind in NereidError.__subclasses__()}
                    raise kinds.get(output.error_code, NereidError)(output.error)
                yield unfinished[output.request_id], output
                if output.is_last:
                    del unfinished[output.request_id], self._inboxes[output.request_id]
        finally:
            for request_id in unfinished:
                self._engine.cancel(request_id)
                del self._inboxes[request_id]

    def _completion(self, output: Output, excerpter: Excerpter | None = None) -> Completion:
        text = ""
        if tokenizer := self._engine.tokenizer:
            excerpter, is_final = excerpter or Excerpter(tokenizer), bool(output.finish_reason)
            text = excerpter.next(output.ids, output.held, is_final).text(tokenizer)
        scored, tops = output.prompt_log_probs, output.prompt_alternatives
        return Completion(
            text=text,
            token_ids=output.ids,
            log_probs=output.log_probs,
            finish_reason=output.finish_reason,
            cached_tokens=output.cached_tokens,
            index=output.index,
            beam_score=output.beam_score,
            top_log_probs=[dict(pairs) for pairs in output.alternatives],
            prompt_log_probs=[] if scored is None else [0.0, *scored],
            prompt_top_log_probs=[{}, *map(dict, tops)] if tops else [],
            details=output.details,
            weights_version=output.weights_version,
        )

    def _whole(self, by_index: dict[int, Output]) -> Completion:
        first, *others = (self._completion(by_index[index]) for index in sorted(by_index))
        details = next(output.details for output in by_index.values() if output.details)
        return replace(first, others=others, details=details)


def _with_options(prompts: Prompts) -> list[tuple[Prompt, dict[str, Any]]]:
    if isinstance(prompts, str):
        raise InvalidRequest("prompts: expected a list of prompts, not one text")
    return [item if isinstance(item, tuple) else (item, {}) for item in prompts]


def _size(prompt: str | list[Message]) -> int:
    try:
        text = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
        return len(text.encode())
    except (TypeError, ValueError, RecursionError) as cause:
        raise InvalidRequest(f"the prompt: {cause}") from None


def _as_sent(name: str, value: Any) -> Any:
    """The value as it would arrive in a tensor."""
    try:
        if name == "draft_logits":
            return np.asarray(value, np.float32).tobytes()
        if isinstance(value, dict):
            return json.dumps(value)
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, str):
                item.encode()
    except (TypeError, ValueError) as cause:
        raise InvalidRequest(f"{name}: {cause}") from None
    return value
