"""Chooses a batch's tokens on the device, in plain torch: no shape depends on any value.

The results are those of `engine/search/sampling.py`. Each stage changes the scores in place, and
leaves alone the rows that do not ask for it.
"""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from nereid.ops.cutoffs import NONE_LEFT, NOT_FINITE, Cutoffs

# Takes scores [rows, vocabulary], parameters [rows, PARAMETERS] and the chosen tokens [rows].
ChoiceStage = Callable[[Tensor, Tensor, Tensor], None]

PARAMETERS = (*Cutoffs._fields, "chance")  # the last is the row's random number, from [0, 1)
SMALL_TOP_K = 256


class Sampling:
    """Edits come as `entries` [any number, 2] in float32, each a token and an amount.

    Row r has those from `starts[r]` to `starts[r + 1]`. The scores that they change are flat, and
    end in a spare row, which takes the entries that are only padding.
    """

    working_rows = 12  # float32 copies of a row's logits that choosing its token can hold at once
    reads_padding = True  # so entries and masks must be uploaded at their buffers' full size

    def add(self, flat_scores: Tensor, starts: Tensor, entries: Tensor) -> None:
        flat_scores.index_add_(0, _places(flat_scores, starts, entries)[1], entries[:, 1])

    def penalize(
        self, flat_scores: Tensor, starts: Tensor, entries: Tensor, penalties: Tensor
    ) -> None:
        """Applies penalties. An amount is a token's count in the reply, and a row lists it once.

        `penalties` has each row's repetition, presence and frequency penalty, and a spare row.
        """
        rows, places = _places(flat_scores, starts, entries)
        repetition, presence, frequency = penalties.index_select(0, rows).unbind(1)
        seen, counts = flat_scores.index_select(0, places), entries[:, 1]
        seen = torch.where(seen < 0, seen * repetition, seen / repetition)
        shifts = torch.where(counts > 0, presence + frequency * counts, 0)
        flat_scores.index_copy_(0, places.long(), seen - shifts)

    def forbid(self, scores: Tensor, mask_rows: Tensor, masks: Tensor) -> None:
        """A mask has a set bit for each allowed token, in int32 words. `mask_rows` may be -1."""
        words = masks.index_select(0, mask_rows.clamp(min=0))
        shifts = torch.arange(32, dtype=torch.int32, device=scores.device)
        bits = ((words[:, :, None] >> shifts) & 1).flatten(1)[:, : scores.shape[1]]
        scores.masked_fill_((bits == 0) & (mask_rows[:, None] >= 0), -torch.inf)

    def choose_best(self, scores: Tensor, chosen: Tensor) -> None:
        """Chooses greedily from scores of any type, and marks rows that have no finite one."""
        peak, best = scores.max(1)
        fault = torch.where(peak == -torch.inf, NONE_LEFT, NOT_FINITE)
        chosen.copy_(torch.where(peak.isfinite(), best, fault))

    def choice_stages(self, wanted: Collection[Cutoffs] | None = None) -> list[ChoiceStage]:
        """Gives the stages that a batch with these cut-offs needs, or by default all stages."""
        ranked = [each for each in wanted or () if each.top_k or each.top_p < 1]
        are_few = all(0 < each.top_k <= SMALL_TOP_K for each in ranked)
        is_needed: dict[ChoiceStage, bool] = {
            self._begin_with_best: True,
            _cut_among_best: bool(ranked) and are_few,
            _cut_top_k: not are_few and any(each.top_k for each in ranked),
            _cut_top_p: not are_few and any(each.top_p < 1 for each in ranked),
            _cut_by_share: any(each.min_p for each in wanted or ()),
            _cut_atypical: any(each.typical_p < 1 for each in wanted or ()),
            _cut_unlikely: any(each.epsilon_cutoff or each.eta_cutoff for each in wanted or ()),
            _choose_at_random: bool(wanted),
        }
        return [stage for stage, needed in is_needed.items() if needed or wanted is None]

    def _begin_with_best(self, scores: Tensor, parameters: Tensor, chosen: Tensor) -> None:
        self.choose_best(scores, chosen)


def _places(flat_scores: Tensor, starts: Tensor, entries: Tensor) -> tuple[Tensor, Tensor]:
    """Each entry's row, and its place in the scores."""
    ends = starts[1:]
    steps = starts.new_zeros(len(entries) + 1).index_add(0, ends, torch.ones_like(ends))
    rows = steps[:-1].cumsum(0, dtype=torch.int32)
    return rows, rows * (len(flat_scores) // len(starts)) + entries[:, 0].int()


def _cut_among_best(scores: Tensor, parameters: Tensor, chosen: Tensor) -> None:
    """Top-k and top-p at once, for when each row that has either has a small k."""
    top_k, top_p = _column(parameters, "top_k"), _column(parameters, "top_p")
    best = scores.topk(min(SMALL_TOP_K, scores.shape[1])).values
    last = top_k.clamp(1, best.shape[1]) - 1
    floor = best.gather(1, last.long())
    # Over all scores, since any number of them may tie with the k-th.
    total = _sum(_weights(scores, parameters).masked_fill(scores < floor, 0))
    inside = _sum((_weights(best, parameters).cumsum(1) < top_p * total).float())
    floor = best.gather(1, torch.where(top_p < 1, torch.minimum(inside, last), last).long())
    scores.masked_fill_((scores < floor) & (top_k > 0), -torch.inf)


def _cut_top_k(scores: Tensor, parameters: Tensor, chosen: Tensor) -> None:
    top_k = _column(parameters, "top_k")
    floor = _threshold(scores, torch.ones_like(top_k), top_k)
    scores.masked_fill_((scores < floor) & (top_k > 0), -torch.inf)


def _cut_top_p(scores: Tensor, parameters: Tensor, chosen: Tensor) -> None:
    weights, top_p = _weights(scores, parameters), _column(parameters, "top_p")
    floor = _threshold(scores, weights, top_p * _sum(weights))
    scores.masked_fill_((scores < floor) & (top_p < 1), -torch.inf)


def _cut_by_share(scores: Tensor, parameters: Tensor, chosen: Tensor) -> None:
    scores.masked_fill_(_weights(scores, parameters) < _column(parameters, "min_p"), -torch.inf)


def _cut_atypical(scores: Tensor, parameters: Tensor, chosen: Tensor) -> None:
    shares, surprises, entropy = _information(_weights(scores, parameters))
    nearness, mass = -(surprises - entropy).abs(), _column(parameters, "typical_p")
    scores.masked_fill_((nearness < _threshold(nearness, shares, mass)) & (mass < 1), -torch.inf)


def _cut_unlikely(scores: Tensor, parameters: Tensor, chosen: Tensor) -> None:
    epsilon, eta = _column(parameters, "epsilon_cutoff"), _column(parameters, "eta_cutoff")
    weights = _weights(scores, parameters)
    is_cut = weights < (epsilon * _sum(weights)).clamp(max=1)
    left = weights.masked_fill(is_cut, 0)
    floor = torch.minimum(eta, eta.sqrt() * (-_information(left)[2]).exp())
    is_cut |= left < (floor * _sum(left)).clamp(max=1)
    scores.masked_fill_(is_cut, -torch.inf)


def _choose_at_random(scores: Tensor, parameters: Tensor, chosen: Tensor) -> None:
    weights = _weights(scores, parameters)
    totals = weights.cumsum(1)
    is_past = totals > _column(parameters, "chance") * totals[:, -1:]
    ids = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
    # A parallel sum may round up at a token without weight, and a chance near 1 may pass them all.
    first = torch.where(is_past & (weights > 0), ids, len(ids)).amin(1)
    drawn = torch.minimum(first, torch.where(weights > 0, ids, 0).amax(1))
    is_sampled = _column(parameters, "temperature")[:, 0] > 0
    chosen.copy_(torch.where(is_sampled & (chosen >= 0), drawn, chosen))


def _threshold(values: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """Each row's highest value at and above which the weights add up to the target.

    It is found a bit at a time, so it is exact without a sort. Where all the weights are too
    little it is NaN, below which nothing lies.
    """
    target = target.clamp(min=torch.finfo(torch.float32).tiny)

    def is_reached(bits: Tensor) -> Tensor:
        return _sum(weights * (values >= bits.view(torch.float32))) >= target

    # From no bit set, or from all in a negative number, flipping any but the sign raises the float.
    bits = is_reached(torch.zeros_like(target, dtype=torch.int32)).int() - 1
    for place in reversed(range(31)):
        higher = bits ^ (1 << place)
        bits = torch.where(is_reached(higher), higher, bits)
    return bits.view(torch.float32)


def _column(parameters: Tensor, name: str) -> Tensor:
    return parameters[:, PARAMETERS.index(name), None]


def _weights(scores: Tensor, parameters: Tensor) -> Tensor:
    """Probabilities at each row's temperature, scaled so that its largest is 1."""
    peak, temperature = scores.amax(1, keepdim=True), _column(parameters, "temperature")
    return ((scores - peak) / torch.where(temperature > 0, temperature, 1)).exp()


def _information(weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shares = weights / _sum(weights)
    surprises = -shares.clamp(min=torch.finfo(torch.float32).tiny).log()
    return shares, surprises, _sum(shares * surprises)


def _sum(values: Tensor) -> Tensor:
    return values.sum(1, keepdim=True)
