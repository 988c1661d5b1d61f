"""Biases, bad words and penalties, in transformers' order."""

import copy

import numpy as np

from nereid.engine.request import Request
from nereid.engine.search.draws import Edits, Entries
from nereid.engine.search.rows import Row
from nereid.engine.search.token_masks import ban_others


class Penalties:
    def __init__(self, request: Request) -> None:
        options = request.options
        self._biases: dict[tuple[int, ...], Entries] = {
            prefix: np.array(list(weights.items()), np.float32)
            for prefix, weights in request.biases.items()
        }
        self._prefix_lengths = sorted({len(prefix) for prefix in request.biases})
        repetition = options.repetition_penalty or 1.0
        self._strengths = repetition, options.presence_penalty, options.frequency_penalty
        self._penalizes = self._strengths != Edits().penalties
        self.active = self._penalizes or bool(self._biases)
        # Kept in the form that a device takes, so that a token costs the same in any long reply.
        from_prompt = list(set(request.prompt)) if repetition != 1 else []
        self._places = dict(zip(from_prompt, range(len(from_prompt)), strict=True))
        self._seen: Entries = np.zeros((len(from_prompt), 2), np.float32)  # grows ahead of use
        self._seen[:, 0] = from_prompt

    def edits(self, tokens: list[int]) -> Edits:
        """The edits for the token after `tokens`. They are valid only until the next `keep`."""
        biases = []
        for length in self._prefix_lengths:
            if length <= len(tokens):
                bias = self._biases.get(tuple(tokens[len(tokens) - length :]))
                if bias is not None:
                    biases.append(bias)
        return Edits(biases, self._seen[: len(self._places)], self._strengths)

    def keep(self, token: int) -> None:
        """Counts a token of the reply."""
        if not self._penalizes:
            return
        if (place := self._places.get(token)) is not None:
            self._seen[place, 1] += 1
            return
        place = self._places[token] = len(self._places)
        if place == len(self._seen):
            self._seen = np.concatenate([self._seen, np.empty((place // 4 + 64, 2), np.float32)])
        self._seen[place, 0], self._seen[place, 1] = token, 1

    def fork(self) -> "Penalties":
        other = copy.copy(self)
        other._places, other._seen = self._places.copy(), self._seen.copy()
        return other


def apply(edits: Edits, scores: Row) -> None:
    for bias in edits.biases:
        scores[bias[:, 0].astype(np.intp)] += bias[:, 1]
    if len(edits.seen):
        repetition, presence, frequency = edits.penalties
        ids, counts = edits.seen[:, 0].astype(np.intp), edits.seen[:, 1]
        seen = scores[ids]
        seen = np.where(seen < 0, seen * repetition, seen / repetition)
        scores[ids] = seen - np.where(counts > 0, presence + frequency * counts, np.float32(0))
    if edits.allowed is not None:
        ban_others(scores, edits.allowed)
