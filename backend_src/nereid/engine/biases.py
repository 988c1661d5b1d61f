"""Turns a request's biased tokens, biased words and bad words into one table."""

import math
from collections.abc import Iterable
from typing import Any

from nereid.errors import InvalidRequest
from nereid.options import Options
from nereid.text.tokenizer import Tokenizer

# A biased word costs the square of its length, in time that all requests wait for.
MAX_WORD_TOKENS = 16

# Maps a prefix to the weights that are added to tokens' logits when the text ends with that prefix.
# The empty prefix always applies.
Biases = dict[tuple[int, ...], dict[int, float]]


def make_biases(options: Options, tokenizer: Tokenizer | None, vocab_size: int) -> Biases:
    biases: Biases = {}

    def add(ids: list[int], weight: float) -> None:
        weights = biases.setdefault(tuple(ids[:-1]), {})
        weights[ids[-1]] = weights.get(ids[-1], 0) + weight

    def spellings(name: str, word: str) -> list[list[int]]:
        found = tokenizer.spellings(word) if tokenizer else []
        if (count := max(map(len, found), default=0)) > MAX_WORD_TOKENS:
            raise InvalidRequest(f"{name}: one has {count} tokens, over {MAX_WORD_TOKENS}")
        return [ids for ids in found if max(ids) < vocab_size]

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


def _pairs(options: Options, keys: str, weights: str) -> Iterable[tuple[Any, float]]:
    left, right = getattr(options, keys), getattr(options, weights)
    # Clients send one empty word to mean none.
    if len(left) != len(right) and not (left == ("",) and not right):
        raise InvalidRequest(f"{weights}: {len(right)} values for {len(left)} {keys}")
    return zip(left, right, strict=False)
