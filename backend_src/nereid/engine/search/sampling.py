"""Draws a token from a row of scores, with transformers' cut-offs in transformers' order."""

import hashlib
import math

import numpy as np

from nereid.engine.search.rows import Ids, Row, log_softmax, top_k
from nereid.ops.cutoffs import GREEDY, Cutoffs
from nereid.options import Options

# Below this, dividing by the temperature only risks an overflow.
GREEDY_BELOW = 1e-5


class Sampler:
    def __init__(self, options: Options, seed: int) -> None:
        self._seed = seed
        self._top_k = options.top_k
        self._temperature = np.float32(options.temperature or 0)
        self._greedy = self._temperature < GREEDY_BELOW or options.top_k == 1 or options.top_p == 0
        cutoffs = [
            (_nucleus, options.top_p, 1),
            (_min_p, options.min_p, 0),
            (_typical, options.typical_p, 1),
            (_epsilon, options.epsilon_cutoff, 0),
            (_eta, options.eta_cutoff, 0),
        ]
        self.cutoffs = GREEDY
        if not self._greedy:
            given = {name: getattr(options, name) for name in Cutoffs._fields}
            self.cutoffs = Cutoffs(**{name: value for name, value in given.items() if value})
        self._cuts = [(cut, value) for cut, value, off in cutoffs if value not in (None, off)]

    def choose(
        self, scores: Row, sequence: int, position: int, proposal: tuple[int, Row] | None = None
    ) -> int:
        """Chooses a token. A proposal is a draft token and the logits that it was drawn from.

        Rejection sampling accepts it as often as can be done without changing the distribution.
        """
        best = int(scores.argmax())
        if self._greedy or not math.isfinite(scores[best]):
            return best
        ids, weights = self.candidates(scores)
        if proposal:
            token, logits = proposal
            ours, theirs = weights / weights.sum(), np.exp(log_softmax(logits))
            our_share = ours[ids == token].sum()
            if uniform(self._seed, ~sequence, position) * theirs[token] < our_share:
                return token
            excess = np.maximum(ours - theirs[ids], 0)
            weights = excess if excess.any() else weights
        totals = weights.cumsum(dtype=np.float64)
        draw = self.chance(sequence, position) * totals[-1]
        return int(ids[totals.searchsorted(draw, "right")])

    def chance(self, sequence: int, position: int) -> float:
        return 0 if self._greedy else uniform(self._seed, sequence, position)

    def candidates(self, scores: Row) -> tuple[Ids, Row]:
        """The tokens that may be drawn, in order of id, and weights in their proportions."""
        ids = top_k(scores, self._top_k or len(scores))
        if len(ids) < len(scores):
            scores = scores[ids]
        weights = np.exp((scores - scores.max()) / self._temperature)
        for cut, value in self._cuts:
            kept = cut(weights, value or 0)
            ids, weights = ids[kept], weights[kept]
        return ids, weights


def uniform(seed: int, sequence: int, position: int) -> float:
    """A random number in [0, 1) that depends only on the arguments, and so not on the batch."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, sequence, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def _nucleus(weights: Row, mass: float) -> Ids:
    total = weights.sum(dtype=np.float64)
    # Tokens below this floor cannot add up to the mass that is cut, so they need no sorting.
    ids = np.flatnonzero(weights >= (1 - mass) * total / len(weights))
    ranked = np.sort(weights[ids])[::-1]
    last = min(int(ranked.cumsum(dtype=np.float64).searchsorted(mass * total)), len(ranked) - 1)
    kept: Ids = ids[weights[ids] >= ranked[last]]
    return kept


def _min_p(weights: Row, share: float) -> Ids:
    return np.flatnonzero(weights >= share * weights.max())


def _typical(weights: Row, mass: float) -> Ids:
    shares, surprises, entropy = _information(weights)
    distances, reach = np.abs(surprises - entropy), 1
    # Only the tokens near enough to hold the mass are sorted.
    while shares[ids := np.flatnonzero(distances <= reach)].sum() < mass and reach < 128:
        reach *= 2
    order = ids[np.argsort(distances[ids])]
    last = min(int(shares[order].cumsum(dtype=np.float64).searchsorted(mass)), len(order) - 1)
    return np.flatnonzero(distances <= distances[order[last]])


def _epsilon(weights: Row, probability: float) -> Ids:
    return np.flatnonzero(weights >= min(probability * weights.sum(), weights.max()))


def _eta(weights: Row, eta: float) -> Ids:
    _, _, entropy = _information(weights)
    return _epsilon(weights, min(eta, math.sqrt(eta) * math.exp(-entropy)))


def _information(weights: Row) -> tuple[Row, Row, float]:
    shares = weights / weights.sum()
    surprises = -np.log(np.maximum(shares, np.finfo(np.float32).tiny))
    return shares, surprises, float((shares * surprises).sum())
