"""Completes a request from the model's defaults, and holds it to the model's limits."""

import itertools
import math
import re
import secrets
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from nereid.declared import build
from nereid.errors import InvalidRequest, StartupError
from nereid.options import MAX_SCHEMA_DEPTH, EmbeddingOptions, Options
from nereid.text.tokenizer import Tokenizer

# The keys of generation_config.json, and the options that they give a default.
CONFIG_KEYS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop_words",
    "num_beams": "beam_width",
} | {
    name: name
    for name in (
        *("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
        *("repetition_penalty", "length_penalty", "early_stopping"),
    )
}

# A biased word costs the square of its length, in time that all requests wait for.
MAX_WORD_TOKENS = 16

# After these tokens, each of those gets its weight added. The empty prefix always applies.
Biases = dict[tuple[int, ...], dict[int, float]]


class Window(NamedTuple):
    """A sequence that outgrows `size` keeps its first tokens, and forgets half of the rest."""

    size: int
    sinks: int

    def excess(self, length: int) -> slice:
        """The tokens to forget. It comes to the same whether a text grows or arrives whole."""
        stride = (self.size - self.sinks) // 2
        return slice(self.sinks, self.sinks + max(0, -(-(length - self.size) // stride)) * stride)


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    options: Options
    seed: int
    max_tokens: int
    min_tokens: int
    eos_ids: frozenset[int]
    stop_ids: frozenset[int]
    stop_words: list[str]
    biases: Biases
    beam_width: int
    speculation: str
    supplied_draft: list[int]
    draft_logits: NDArray[np.float32] | None
    window: Window | None
    received: float  # by time.monotonic
    embedding: EmbeddingOptions | None = None


@dataclass(frozen=True)
class Rules:
    vocab_size: int
    context_length: int
    pool_tokens: int
    eos_ids: frozenset[int]
    defaults: Options
    samples_by_default: bool
    speculations: list[str]  # those that a request may name
    tokenizer: Tokenizer | None
    lacking: tuple[str, ...] = ()  # options that the device can serve only at their defaults
    window: Window | None = None

    def apply(self, prompt: list[int], given: Options) -> Request:
        room = self._room_after(prompt, given)
        options = self._with_defaults(given)
        self._check(given, options)
        eos_ids = self.eos_ids if options.end_id is None else frozenset([options.end_id])
        width = options.beam_width or 1
        return Request(
            prompt=prompt,
            options=options,
            seed=secrets.randbits(64) if options.seed is None else options.seed,
            max_tokens=min(room, options.max_tokens or self.context_length),
            min_tokens=options.min_tokens or 0,
            eos_ids=frozenset(
                token
                for token in eos_ids
                if 0 <= token < self.vocab_size and not options.ignore_eos
            ),
            stop_ids=frozenset(options.stop_token_ids),
            stop_words=[word for word in options.stop_words or () if word],
            biases=self._biases(options),
            beam_width=width,
            # Beams already fill the rows that a draft would use, and rarely outlive a few steps.
            speculation="off" if width > 1 else options.speculation or "off",
            supplied_draft=[]
            if width > 1 or given.speculation == "off"
            else list(options.draft_input_ids),
            draft_logits=self._draft_logits(options),
            window=self.window,
            received=time.monotonic(),
        )

    def apply_to_embedding(self, prompt: list[int], how: EmbeddingOptions) -> Request:
        if "return_prompt_log_probs" in self.lacking:
            raise InvalidRequest("this server's device gives no hidden states to embed with")
        self._check_prompt(prompt, replies=0)
        options = Options(
            beam_width=1,
            speculation="off",
            stop_words=(),
            priority=how.priority,
            deadline_ms=how.deadline_ms,
            cache_salt=how.cache_salt,
        )
        return replace(self.apply(prompt[:1], options), prompt=prompt, window=None, embedding=how)

    def _room_after(self, prompt: list[int], options: Options) -> int:
        if not self.window:
            return self._check_prompt(prompt, replies=1) - len(prompt)
        if options.return_prompt_log_probs and len(prompt) > self.window.size:
            raise InvalidRequest(
                f"return_prompt_log_probs: the prompt's {len(prompt)} tokens are over the "
                f"attention window, {self.window.size}"
            )
        self._check_prompt(prompt, replies=None)
        return sys.maxsize

    def _check_prompt(self, prompt: list[int], replies: int | None) -> int:
        """Gives the limit. `replies` more tokens must fit in it, unless that is None."""
        if not prompt:
            raise InvalidRequest("the prompt is empty: it needs at least 1 token")
        limit, what = min((self.context_length, "context"), (self.pool_tokens, "KV pool"))
        if replies is not None and len(prompt) + replies > limit:
            raise InvalidRequest(
                f"the prompt has {len(prompt)} tokens, and the {what} holds {limit}"
                f"{' with the reply' * replies}; shorten it or set truncate"
            )
        self._check_ids("input_ids", (min(prompt), max(prompt)))
        return limit

    def _with_defaults(self, options: Options) -> Options:
        unset = {
            name: getattr(self.defaults, name)
            for name in (*CONFIG_KEYS.values(), "speculation", "draft_length")
            if getattr(options, name) is None
        }
        # Narrowing the choice asks for sampling, even of a model that is greedy by default.
        narrows = any((options.top_k, options.min_p, options.epsilon_cutoff, options.eta_cutoff))
        narrows |= any(mass is not None and mass < 1 for mass in (options.top_p, options.typical_p))
        if "temperature" in unset and not (self.samples_by_default or options.do_sample or narrows):
            unset["temperature"] = 0.0
        return structs.replace(options, **unset)

    def _check(self, given: Options, options: Options) -> None:
        if options.end_id is not None and options.end_id >= self.vocab_size:
            raise InvalidRequest(f"end_id: {options.end_id} is not below {self.vocab_size}")
        for name in ("stop_token_ids", "logit_bias_ids", "draft_input_ids"):
            self._check_ids(name, getattr(options, name))
        if given.max_tokens and (given.min_tokens or 0) > given.max_tokens:
            raise InvalidRequest(
                f"min_tokens: {given.min_tokens} is over max_tokens, {given.max_tokens}"
            )
        if 1 < (width := options.beam_width or 1) < options.num_return_sequences:
            raise InvalidRequest(
                f"num_return_sequences: {options.num_return_sequences} is over beam_width, {width}"
            )
        for name in self.lacking:
            if (value := getattr(options, name)) and (value != 1 or value is True):
                raise InvalidRequest(f"{name}: this server's device does not support it")
        if options.speculation not in self.speculations:
            raise InvalidRequest(
                f"speculation: this server has {', '.join(self.speculations)}; "
                f"{options.speculation} needs its --draft-model"
            )
        kind, guide = options.guided_decoding_guide_type, options.guided_decoding_guide
        if bool(guide) != (kind not in ("", "json")):
            raise InvalidRequest(
                f"guided_decoding_guide: guided_decoding_guide_type {kind!r} "
                + ("takes none" if guide else "needs one")
            )
        if kind == "json_schema" and (depth := _json_depth(guide)) > MAX_SCHEMA_DEPTH:
            raise InvalidRequest(
                f"guided_decoding_guide: {depth} levels of nesting are over the limit of "
                f"{MAX_SCHEMA_DEPTH}"
            )
        if (options.seed or 0) >= 2**64:
            raise InvalidRequest("seed: expected int < 2**64")
        for name in ("stop_words", "bad_words", "embedding_bias_words"):
            if not self.tokenizer and any(getattr(options, name) or ()):
                raise InvalidRequest(f"{name}: the model has no tokenizer")

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise InvalidRequest(f"{name}: {token} is not in 0 to {self.vocab_size - 1}")

    def _biases(self, options: Options) -> Biases:
        biases: Biases = {}

        def add(ids: list[int], weight: float) -> None:
            weights = biases.setdefault(tuple(ids[:-1]), {})
            weights[ids[-1]] = weights.get(ids[-1], 0) + weight

        def spellings(name: str, word: str) -> list[list[int]]:
            found = self.tokenizer.spellings(word) if self.tokenizer else []
            if (count := max(map(len, found), default=0)) > MAX_WORD_TOKENS:
                raise InvalidRequest(f"{name}: one has {count} tokens, over {MAX_WORD_TOKENS}")
            return [ids for ids in found if max(ids) < self.vocab_size]

        for token, weight in _pairs(options, "logit_bias_ids", "logit_bias_weights"):
            add([token], weight)
        for word, weight in _pairs(options, "embedding_bias_words", "embedding_bias_weights"):
            for ids in spellings("embedding_bias_words", word):
                for end in range(len(ids)):
                    add(ids[: end + 1], weight)
        for word in options.bad_words:
            for ids in spellings("bad_words", word):
                add(ids, -math.inf)
        return biases

    def _draft_logits(self, options: Options) -> NDArray[np.float32] | None:
        if not options.draft_logits:
            return None
        ids = options.draft_input_ids
        if len(options.draft_logits) != 4 * len(ids) * self.vocab_size:
            raise InvalidRequest(
                f"draft_logits: expected a row of {self.vocab_size} for each of the {len(ids)} "
                f"draft_input_ids, not {len(options.draft_logits) // 4} values"
            )
        logits = np.frombuffer(options.draft_logits, np.float32).reshape(len(ids), -1)
        if not np.isfinite([logits.max(1), logits[range(len(ids)), ids]]).all():
            raise InvalidRequest("draft_logits: a value is NaN or +inf, or a draft token's is -inf")
        return logits


def _pairs(options: Options, keys: str, weights: str) -> Iterable[tuple[Any, float]]:
    left, right = getattr(options, keys), getattr(options, weights)
    # Clients send one empty word to mean none.
    if len(left) != len(right) and not (left == ("",) and not right):
        raise InvalidRequest(f"{weights}: {len(right)} values for {len(left)} {keys}")
    return zip(left, right, strict=False)


def _json_depth(text: str) -> int:
    """Without parsing it, which would recurse. A string may be unclosed, to keep this linear."""
    marks = re.findall(r'"(?:[^"\\]|\\.)*+"?|([][{}])', text)
    return max(itertools.accumulate(1 if x in "[{" else -1 for x in marks if x), default=0)


def read_defaults(generation_config: dict[str, Any]) -> Options:
    values = {name: generation_config.get(key) for key, name in CONFIG_KEYS.items()}
    if values["temperature"] is None:
        values["temperature"] = 1.0
    if isinstance(values["stop_words"], str):
        values["stop_words"] = [values["stop_words"]]
    values["early_stopping"] = values["early_stopping"] is True  # it may be "never"
    try:
        return build(Options, values, StartupError)
    except StartupError as cause:
        raise StartupError(f"generation_config.json: {cause}") from None
