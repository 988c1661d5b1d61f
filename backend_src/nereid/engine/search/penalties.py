"""Biases, bad words and penalties, in transformers' order."""

import copy
from collections import Counter

import numpy as np

from nereid.engine.rules import Request
from nereid.engine.search.rows import Row


class Penalties:
    def __init__(self, request: Request) -> None:
        options = request.options
        self._biases = {
            prefix: (np.fromiter(weights, np.intp), np.fromiter(weights.values(), np.float32))
            for prefix, weights in request.biases.items()
        }
        self._prefix_lengths = sorted({len(prefix) for prefix in request.biases})
        self._repetition = options.repetition_penalty or 1.0
        self._presence, self._frequency = options.presence_penalty, options.frequency_penalty
        self._seen = set(request.prompt) if self._repetition != 1 else set()
        self._counts: Counter[int] = Counter()
        self.active = bool(self._biases or self._seen or self._presence or self._frequency)

    def apply(self, scores: Row, tokens: list[int]) -> None:
        for length in self._prefix_lengths:
            if length <= len(tokens) and (
                bias := self._biases.get(tuple(tokens[len(tokens) - length :]))
            ):
                scores[bias[0]] += bias[1]
        if self._repetition != 1:
            ids = np.fromiter(self._seen, np.intp)
            seen = scores[ids]
            scores[ids] = np.where(seen < 0, seen * self._repetition, seen / self._repetition)
        if self._presence or self._frequency:
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[np.fromiter(self._counts, np.intp)] -= self._presence + self._frequency * counts

    def keep(self, token: int) -> None:
        if self.active:
            self._seen.add(token)
            self._counts[token] += 1

    def fork(self) -> "Penalties":
        other = copy.copy(self)
        other._seen, other._counts = self._seen.copy(), self._counts.copy()
        return other
