"""`search/sampling.py` for a whole batch on the device: no shape depends on any value.

Each stage changes `scores` [rows, vocabulary] in place, and leaves alone the rows that do not ask
for it. A parameter is a column, [rows, 1].
"""

import torch
from torch import Tensor

from nereid.engine.search.draws import NONE_LEFT, NOT_FINITE


def add(flat_scores: Tensor, places: Tensor, amounts: Tensor) -> None:
    flat_scores.index_add_(0, places, amounts)


def penalize(flat_scores: Tensor, places: Tensor, penalties: Tensor) -> None:
    seen = flat_scores.index_select(0, places)
    flat_scores.index_copy_(
        0, places.long(), torch.where(seen < 0, seen * penalties, seen / penalties)
    )


def cut_by_rank(scores: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    ranked = scores.sort(descending=True).values
    last = torch.where(top_k > 0, top_k, scores.shape[1]).clamp(max=scores.shape[1]) - 1
    floor = _at(ranked, last)
    totals = _weights(ranked, temperature).masked_fill(ranked < floor, 0).cumsum(1)
    nucleus_floor = _at(ranked, _count(totals < top_p * totals[:, -1:]))
    scores.masked_fill_(scores < torch.where(top_p < 1, nucleus_floor, floor), -torch.inf)


def cut_by_share(scores: Tensor, temperature: Tensor, min_p: Tensor) -> None:
    scores.masked_fill_(_weights(scores, temperature) < min_p, -torch.inf)


def cut_atypical(scores: Tensor, temperature: Tensor, mass: Tensor) -> None:
    shares, surprises, entropy = _information(_weights(scores, temperature))
    distances = (surprises - entropy).abs()
    nearest, order = distances.sort()
    last = _count(_at(shares, order).cumsum(1) < mass).clamp(max=scores.shape[1] - 1)
    scores.masked_fill_((distances > _at(nearest, last)) & (mass < 1), -torch.inf)


def cut_unlikely(scores: Tensor, temperature: Tensor, epsilon: Tensor, eta: Tensor) -> None:
    weights = _weights(scores, temperature)
    is_cut = weights < (epsilon * weights.sum(1, keepdim=True)).clamp(max=1)
    left = weights.masked_fill(is_cut, 0)
    floor = torch.minimum(eta, eta.sqrt() * (-_information(left)[2]).exp())
    is_cut |= left < (floor * left.sum(1, keepdim=True)).clamp(max=1)
    scores.masked_fill_(is_cut, -torch.inf)


def choose_best(scores: Tensor, chosen: Tensor) -> None:
    """Chooses greedily, and marks rows with no finite score. Runs before `choose_at_random`."""
    peak, best = scores.max(1)
    fault = torch.where(peak == -torch.inf, NONE_LEFT, NOT_FINITE)
    chosen.copy_(torch.where(peak.isfinite(), best, fault))


def choose_at_random(scores: Tensor, temperature: Tensor, chance: Tensor, chosen: Tensor) -> None:
    weights = _weights(scores, temperature)
    totals = weights.cumsum(1)
    ids = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
    # A parallel sum may round up at a token without weight, and a chance near 1 may pass them all.
    first = torch.where((totals > chance * totals[:, -1:]) & (weights > 0), ids, len(ids)).amin(1)
    drawn = torch.minimum(first, torch.where(weights > 0, ids, 0).amax(1))
    chosen.copy_(torch.where((temperature[:, 0] > 0) & (chosen >= 0), drawn, chosen))


def describe(logits: Tensor, chosen: Tensor, top_ids: Tensor, log_probs: Tensor) -> None:
    """The log probabilities are the chosen token's, then those of the top ones."""
    everything = logits.float().log_softmax(1)
    top = everything.topk(top_ids.shape[1])
    top_ids.copy_(top.indices)
    log_probs.copy_(torch.cat([_at(everything, chosen.clamp(min=0)[:, None]), top.values], 1))


def _weights(scores: Tensor, temperature: Tensor) -> Tensor:
    """Probabilities at this temperature, scaled so that each row's largest is 1."""
    peak = scores.amax(1, keepdim=True)
    return ((scores - peak) / torch.where(temperature > 0, temperature, 1)).exp()


def _information(weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shares = weights / weights.sum(1, keepdim=True)
    surprises = -shares.clamp(min=torch.finfo(torch.float32).tiny).log()
    return shares, surprises, (shares * surprises).sum(1, keepdim=True)


def _count(flags: Tensor) -> Tensor:
    return flags.sum(1, keepdim=True, dtype=torch.int32)


def _at(values: Tensor, places: Tensor) -> Tensor:
    return values.gather(1, places.long())
