"""Turns one row of logits into a token, in transformers' order: penalties, temperature, k, p.

Rows are handled one by one, so a result never depends on the rest of the batch.
"""

import hashlib
import math
import secrets
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from nereid.options import Options

Row = NDArray[np.float32]
Ids = NDArray[np.intp]

# Below this, dividing by the temperature only risks an overflow.
GREEDY_BELOW = 1e-5


class Sampler:
    def __init__(self, options: Options, prompt: list[int]) -> None:
        self._options = options
        self._temperature = options.temperature or 0.0
        self._greedy = self._temperature < GREEDY_BELOW or options.top_k == 1 or options.top_p == 0
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._repetition = options.repetition_penalty or 1.0
        self._seen = set(prompt) if self._repetition != 1 else set()
        self._counts: Counter[int] = Counter()

    def choose(self, logits: Row, position: int, banned: list[int]) -> int:
        scores = self._penalize(logits, banned)
        best = int(scores.argmax())
        if self._greedy or not math.isfinite(scores[best]):
            return best
        ids, weights = self.candidates(scores)
        totals = weights.cumsum(dtype=np.float64)
        return int(ids[totals.searchsorted(uniform(self._seed, position) * totals[-1], "right")])

    def keep(self, token: int) -> None:
        self._seen.add(token)
        self._counts[token] += 1

    def candidates(self, scores: Row) -> tuple[Ids, Row]:
        """The tokens that may be drawn, in order of id, and weights in their proportions."""
        top_k, top_p = self._options.top_k or len(scores), self._options.top_p or 1.0
        if top_k < len(scores):
            ids = _top_k(scores, top_k)
            scores = scores[ids]
        else:
            ids = np.arange(len(scores))
        weights = np.exp((scores - scores.max()) / np.float32(self._temperature))
        if top_p < 1:
            kept = _nucleus(weights, top_p)
            ids, weights = ids[kept], weights[kept]
        return ids, weights

    def _penalize(self, logits: Row, banned: list[int]) -> Row:
        presence, frequency = self._options.presence_penalty, self._options.frequency_penalty
        if not (banned or presence or frequency or self._repetition != 1):
            return logits
        scores = logits.copy()
        if self._repetition != 1:
            ids = np.fromiter(self._seen, np.intp)
            seen = scores[ids]
            scores[ids] = np.where(seen < 0, seen * self._repetition, seen / self._repetition)
        if presence or frequency:
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[np.fromiter(self._counts, np.intp)] -= presence + frequency * counts
        scores[banned] = -np.inf
        return scores


def uniform(seed: int, position: int, sequence_index: int = 0) -> float:
    """A draw from [0, 1) with no generator state, so that nothing but its arguments can move it."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, sequence_index, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def log_probability(logits: Row, token: int) -> float:
    shifted = logits - logits.max()
    return float(shifted[token] - np.log(np.exp(shifted).sum()))


def _top_k(scores: Row, k: int) -> Ids:
    # The k-th best of a sample is no better than the k-th best of all, and is cheaper to find.
    sample = scores[:: 16 if len(scores) > 64 * k else 1]
    ids = np.flatnonzero(scores >= np.partition(sample, -k)[-k])
    kept: Ids = ids[scores[ids] >= np.partition(scores[ids], -k)[-k]]
    return kept


def _nucleus(weights: Row, top_p: float) -> Ids:
    total = weights.sum(dtype=np.float64)
    # Tokens below this floor cannot add up to the mass that is cut, so they need no sorting.
    ids = np.flatnonzero(weights >= (1 - top_p) * total / len(weights))
    ranked = np.sort(weights[ids])[::-1]
    last = min(int(ranked.cumsum(dtype=np.float64).searchsorted(top_p * total)), len(ranked) - 1)
    kept: Ids = ids[weights[ids] >= ranked[last]]
    return kept
