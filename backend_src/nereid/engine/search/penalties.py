"""Biases, bad words and penalties, in transformers' order."""

import copy
from collections import Counter

import numpy as np

from nereid.engine.request import Request
from nereid.engine.search.draws import Edit, Edits
from nereid.engine.search.rows import Row


class Penalties:
    def __init__(self, request: Request) -> None:
        options = request.options
        self._biases = {
            prefix: Edit(np.fromiter(weights, np.intp), np.fromiter(weights.values(), np.float32))
            for prefix, weights in request.biases.items()
        }
        self._prefix_lengths = sorted({len(prefix) for prefix in request.biases})
        self._repetition = options.repetition_penalty or 1.0
        self._presence, self._frequency = options.presence_penalty, options.frequency_penalty
        self._seen = set(request.prompt) if self._repetition != 1 else set()
        self._seen_ids = np.fromiter(self._seen, np.intp)  # replaced, never changed: forks share it
        self._counts: Counter[int] = Counter()
        self.follow_tokens = bool(
            any(self._prefix_lengths) or self._seen or self._presence or self._frequency
        )
        self.active = self.follow_tokens or bool(self._biases)

    def edits(self, tokens: list[int]) -> Edits:
        edits = Edits([], [], [])
        for length in self._prefix_lengths:
            if length <= len(tokens) and (
                bias := self._biases.get(tuple(tokens[len(tokens) - length :]))
            ):
                edits.biases.append(bias)
        if self._repetition != 1:
            edits.repetitions.append(Edit(self._seen_ids, self._repetition))
        if self._presence or self._frequency:
            counts = np.fromiter(self._counts.values(), np.float32)
            amounts = -(self._presence + self._frequency * counts)
            edits.shifts.append(Edit(np.fromiter(self._counts, np.intp), amounts))
        return edits

    def keep(self, token: int) -> None:
        if self.follow_tokens:
            if token not in self._seen:
                self._seen.add(token)
                self._seen_ids = np.append(self._seen_ids, token)
            self._counts[token] += 1

    def fork(self) -> "Penalties":
        other = copy.copy(self)
        other._seen, other._counts = self._seen.copy(), self._counts.copy()
        return other


def apply(edits: Edits, scores: Row) -> None:
    for ids, amounts in edits.biases:
        scores[ids] += amounts
    for ids, penalty in edits.repetitions:
        seen = scores[ids]
        scores[ids] = np.where(seen < 0, seen * penalty, seen / penalty)
    for ids, amounts in edits.shifts:
        scores[ids] += amounts
