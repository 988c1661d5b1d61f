"""Completes a request from the model's defaults, and holds it to the model's limits."""

from dataclasses import dataclass
from typing import Any

from msgspec import structs

from nereid.declared import build
from nereid.errors import InvalidRequest, StartupError
from nereid.options import Options

# The keys of generation_config.json, and the options that they give a default.
CONFIG_KEYS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "repetition_penalty": "repetition_penalty",
    "stop_strings": "stop_words",
}


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    options: Options
    max_tokens: int
    min_tokens: int
    eos_ids: frozenset[int]
    stop_words: list[str]


@dataclass(frozen=True)
class Rules:
    vocab_size: int
    context_length: int
    pool_tokens: int
    eos_ids: frozenset[int]
    defaults: Options
    samples_by_default: bool

    def apply(self, prompt: list[int], options: Options) -> Request:
        room = self._room_after(prompt)
        if options.end_id is not None and options.end_id >= self.vocab_size:
            raise InvalidRequest(f"end_id: {options.end_id} is not below {self.vocab_size}")
        if options.max_tokens and (options.min_tokens or 0) > options.max_tokens:
            raise InvalidRequest(
                f"min_tokens: {options.min_tokens} is over max_tokens, {options.max_tokens}"
            )
        options = self._with_defaults(options)
        eos_ids = self.eos_ids if options.end_id is None else frozenset([options.end_id])
        return Request(
            prompt=prompt,
            options=options,
            max_tokens=min(room, options.max_tokens or room),
            min_tokens=options.min_tokens or 0,
            eos_ids=frozenset(
                token
                for token in eos_ids
                if 0 <= token < self.vocab_size and not options.ignore_eos
            ),
            stop_words=[word for word in options.stop_words or () if word],
        )

    def _room_after(self, prompt: list[int]) -> int:
        if not prompt:
            raise InvalidRequest("the prompt is empty: it needs at least 1 token")
        limit, what = min((self.context_length, "context"), (self.pool_tokens, "KV pool"))
        if len(prompt) >= limit:
            raise InvalidRequest(
                f"the prompt has {len(prompt)} tokens, and the {what} holds {limit} with the "
                "reply; shorten it or set truncate"
            )
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < self.vocab_size:
                raise InvalidRequest(f"input_ids: {token} is not in 0 to {self.vocab_size - 1}")
        return limit - len(prompt)

    def _with_defaults(self, options: Options) -> Options:
        unset = {
            name: getattr(self.defaults, name)
            for name in CONFIG_KEYS.values()
            if getattr(options, name) is None
        }
        # Narrowing the choice asks for sampling, even of a model that is greedy by default.
        narrows = bool(options.top_k) or (options.top_p is not None and options.top_p < 1)
        if "temperature" in unset and not (self.samples_by_default or narrows):
            unset["temperature"] = 0.0
        return structs.replace(options, **unset)


def read_defaults(generation_config: dict[str, Any]) -> Options:
    values = {name: generation_config.get(key) for key, name in CONFIG_KEYS.items()}
    if values["temperature"] is None:
        values["temperature"] = 1.0
    if isinstance(values["stop_words"], str):
        values["stop_words"] = [values["stop_words"]]
    try:
        return build(Options, values, StartupError)
    except StartupError as cause:
        raise StartupError(f"generation_config.json: {cause}") from None
