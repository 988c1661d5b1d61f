"""Chooses each row's token, with every cut-off and no sort.

One pass over the scores leaves the peak and the mass of each chunk of the vocabulary. Then a
program for each row raises a floor, the lowest score that may be drawn, and reads again only the
chunks whose peaks reach it. Under top-k or a peaked distribution those are few.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nereid.ops import cutoffs
from nereid.ops.sampling import PARAMETERS

CHUNK = tl.constexpr(128)  # tokens
TILE = tl.constexpr(32)  # chunks that a program reads at once
INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)  # a floor that leaves out only banned tokens
NOT_FINITE, NONE_LEFT = tl.constexpr(cutoffs.NOT_FINITE), tl.constexpr(cutoffs.NONE_LEFT)
COLUMNS = tl.constexpr(len(PARAMETERS))
TEMPERATURE, TOP_K, TOP_P, MIN_P, TYPICAL_P, EPSILON, ETA, CHANCE = map(
    tl.constexpr, range(len(PARAMETERS))
)


class SampledRow(NamedTuple):
    scores: tl.tensor  # points to them
    size: tl.tensor  # of the vocabulary
    peaks: tl.tensor  # the values, of each chunk
    peak: tl.tensor
    temperature: tl.tensor
    listed: tl.tensor  # points to room for the numbers of the chunks that are to be read


@triton.jit
def summarize_chunks(
    scores: tl.tensor,
    parameters: tl.tensor,  # None if all rows are greedy
    peaks: tl.tensor,  # [rows, CHUNKS]
    masses: tl.tensor,  # [rows, CHUNKS]: the sum of a chunk's weights, where its peak's is 1
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Grid: rows, tiles."""
    row = tl.program_id(0).to(tl.int64)
    chunks = tl.program_id(1) * TILE + tl.arange(0, TILE)
    ids = chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    values = tl.load(scores + row * VOCABULARY + ids, ids < VOCABULARY, -INF).to(tl.float32)
    own_peaks = tl.max(tl.where(values < INF, values, INF), 1)  # a maximum would skip NaN
    tl.store(peaks + row * CHUNKS + chunks, own_peaks)
    if parameters is not None:
        temperature = tl.load(parameters + row * COLUMNS + TEMPERATURE)
        if temperature > 0:
            weights = _weights(values, tl.maximum(own_peaks, LOWEST)[:, None], temperature)
            tl.store(masses + row * CHUNKS + chunks, tl.sum(weights, 1))


@triton.jit
def choose_token(
    scores: tl.tensor,
    parameters: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    listed: tl.tensor,  # [rows, CHUNKS], to work in
    chosen: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Grid: rows."""
    at, chunks = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNKS)
    scores += at * VOCABULARY
    own_peaks = tl.load(peaks + at * CHUNKS + chunks)
    peak = tl.max(own_peaks)
    ids = tl.min(tl.where(own_peaks == peak, chunks, CHUNKS)) * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(scores + ids, ids < VOCABULARY, -INF).to(tl.float32)
    token = tl.min(tl.where(values == peak, ids, VOCABULARY))
    token = tl.where(peak == INF, NOT_FINITE, tl.where(peak == -INF, NONE_LEFT, token))
    if parameters is not None:
        parameters += at * COLUMNS
        temperature = tl.load(parameters + TEMPERATURE)
        if (temperature > 0) & (token >= 0):
            size = tl.full((), VOCABULARY, tl.int32)
            row = SampledRow(scores, size, own_peaks, peak, temperature, listed + at * CHUNKS)
            token = _sample(row, parameters, masses + at * CHUNKS)
    tl.store(chosen + at, token)


@triton.jit
def _sample(row: SampledRow, parameters: tl.tensor, stored_masses: tl.tensor) -> tl.tensor:
    masses = tl.load(stored_masses + tl.arange(0, row.peaks.shape[0]))
    masses *= _weights(row.peaks, row.peak, row.temperature)
    floor = tl.full((), LOWEST, tl.float32)

    top_k = tl.load(parameters + TOP_K)
    if (top_k > 0) & (top_k < row.size):
        floor = _threshold(row, floor, _bound(row, floor, top_k, True), top_k, True, None)
        masses = _weigh_chunks(row, floor, stored_masses)
    weighed_floor = floor

    top_p = tl.load(parameters + TOP_P)
    if top_p < 1:
        total = tl.sum(masses)
        # Tokens below this cannot add up to the mass that is cut.
        floor = tl.maximum(floor, _score_of(row, (1 - top_p) * total / (2 * row.size)))
        target = top_p * total
        floor = _threshold(row, floor, _bound(row, floor, target, False), target, False, None)

    min_p = tl.load(parameters + MIN_P)
    if min_p > 0:
        floor = tl.maximum(floor, _score_of(row, min_p))

    typical_p = tl.load(parameters + TYPICAL_P)
    if typical_p < 1:
        _ban_atypical(row, floor, typical_p)

    epsilon = tl.load(parameters + EPSILON)
    if epsilon > 0:
        total, _mean, best = _moments(row, floor)
        floor = tl.maximum(floor, tl.minimum(best, _score_of(row, epsilon * total)))

    eta = tl.load(parameters + ETA)
    if eta > 0:
        total, mean, best = _moments(row, floor)
        # The exponential of the negated entropy is the mean score's weight, over the total.
        least = tl.minimum(eta * total, tl.sqrt(eta) * _weights(mean, row.peak, row.temperature))
        floor = tl.maximum(floor, tl.minimum(best, _score_of(row, least)))

    if (floor > weighed_floor) | (typical_p < 1):
        masses = _weigh_chunks(row, floor, stored_masses)
    chunk, rest = _pick(masses, tl.load(parameters + CHANCE) * tl.sum(masses))
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(row.scores + ids, ids < row.size, -INF)
    weights = tl.where(values >= floor, _weights(values, row.peak, row.temperature), 0.0)
    place, _rest = _pick(weights, rest)
    return chunk * CHUNK + place


@triton.jit
def _bound(row: SampledRow, floor: tl.tensor, target: tl.tensor, COUNTS: tl.constexpr) -> tl.tensor:
    """A score that the threshold is not below, because the peaks above it reach the target."""
    weights = 1.0 if COUNTS else _weights(row.peaks, row.peak, row.temperature)
    low, high = tl.min(tl.where(row.peaks >= floor, row.peaks, INF)), row.peak
    middle, bound = low, floor
    for _ in range(10):
        is_reached = tl.sum(tl.where(row.peaks >= middle, weights, 0.0)) >= target
        bound = tl.where(is_reached, middle, bound)
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
        middle = 0.5 * low + 0.5 * high
    return bound


@triton.jit
def _threshold(
    row: SampledRow,
    floor: tl.tensor,
    low: tl.tensor,  # a bound on the result
    target: tl.tensor,
    COUNTS: tl.constexpr,  # each token weighs 1
    center: tl.tensor,  # if given, a token's value is its negated distance from this score
) -> tl.tensor:
    """The highest value at and above which the weights add up to the target, or else the lowest.

    Each round quarters the range that holds it, until only one value is left there.
    """
    high = row.peak if center is None else tl.zeros_like(low)
    too_high = tl.full((), INF, tl.float32)
    is_open = low < INF
    while is_open:
        quarter = 0.25 * high - 0.25 * low
        first, second, third = low + quarter, low + 2 * quarter, high - quarter
        above_first = tl.zeros((TILE, CHUNK), tl.float32)
        above_second, above_third = above_first, above_first
        lowest, highest = above_first + INF, above_first - INF
        count = _list_chunks(row, low if center is None else floor)
        for start in range(0, count, TILE):
            _chunks, scores = _read_tile(row, start, count)
            weights = 1.0 if COUNTS else _weights(scores, row.peak, row.temperature)
            values = scores
            if center is not None:
                values = tl.where(scores >= floor, -tl.abs(scores - center), -INF)
            above_first += tl.where(values >= first, weights, 0.0)
            above_second += tl.where(values >= second, weights, 0.0)
            above_third += tl.where(values >= third, weights, 0.0)
            lowest = tl.minimum(lowest, tl.where(values >= low, values, INF))
            highest = tl.maximum(highest, tl.where(values < too_high, values, -INF))
        least, most = tl.min(lowest), tl.max(highest)
        low, too_high = _narrow(low, too_high, first, tl.sum(above_first) >= target)
        low, too_high = _narrow(low, too_high, second, tl.sum(above_second) >= target)
        low, too_high = _narrow(low, too_high, third, tl.sum(above_third) >= target)
        low, high = tl.maximum(least, tl.minimum(low, most)), tl.minimum(most, too_high)
        is_open = least < most
    return low


@triton.jit
def _narrow(
    low: tl.tensor, too_high: tl.tensor, tried: tl.tensor, is_reached: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    raised, lowered = tl.maximum(low, tried), tl.minimum(too_high, tried)
    return tl.where(is_reached, raised, low), tl.where(is_reached, too_high, lowered)


@triton.jit
def _ban_atypical(row: SampledRow, floor: tl.tensor, mass: tl.tensor) -> None:
    """A token's surprise is as far from the entropy as its score is from the mean score."""
    total, mean, _best = _moments(row, floor)
    reach = -_threshold(row, floor, tl.full((), LOWEST, tl.float32), mass * total, False, mean)
    count = _list_chunks(row, floor)
    for start in range(0, count, TILE):
        chunks, scores = _read_tile(row, start, count)
        places = row.scores + chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
        tl.store(places, -INF, (scores >= floor) & (tl.abs(scores - mean) > reach))


@triton.jit
def _moments(row: SampledRow, floor: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gives the total weight, mean score and best score of the tokens that reach the floor."""
    totals = tl.zeros((TILE, CHUNK), tl.float32)
    gaps, best = totals, totals - INF
    count = _list_chunks(row, floor)
    for start in range(0, count, TILE):
        _chunks, scores = _read_tile(row, start, count)
        weights = tl.where(scores >= floor, _weights(scores, row.peak, row.temperature), 0.0)
        totals += weights
        gaps += weights * tl.where(weights > 0, row.peak - scores, 0.0)
        best = tl.maximum(best, scores)
    total = tl.sum(totals)
    return total, row.peak - tl.sum(gaps) / total, tl.max(best)


@triton.jit
def _weigh_chunks(row: SampledRow, floor: tl.tensor, masses: tl.tensor) -> tl.tensor:
    """Each chunk's weight in tokens that reach the floor. `masses` is room to work in."""
    count = _list_chunks(row, floor)
    for start in range(0, count, TILE):
        chunks, scores = _read_tile(row, start, count)
        weights = tl.where(scores >= floor, _weights(scores, row.peak, row.temperature), 0.0)
        tl.store(masses + chunks, tl.sum(weights, 1), chunks >= 0)
    tl.debug_barrier()
    return tl.load(masses + tl.arange(0, row.peaks.shape[0]), row.peaks >= floor, 0.0)


@triton.jit
def _list_chunks(row: SampledRow, floor: tl.tensor) -> tl.tensor:
    """Lists the chunks whose peaks reach the floor, for `_read_tile`, and gives their number."""
    reaches = (row.peaks >= floor).to(tl.int32)
    places = tl.cumsum(reaches, 0) - 1
    tl.debug_barrier()  # other threads may still be reading the last list
    tl.store(row.listed + places, tl.arange(0, row.peaks.shape[0]), reaches > 0)
    tl.debug_barrier()
    return tl.sum(reaches)


@triton.jit
def _read_tile(row: SampledRow, start: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The listed chunks from `start` on, with -1 past the last, and their scores."""
    at = start + tl.arange(0, TILE)
    chunks = tl.load(row.listed + at, at < count, -1)
    ids = chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    return chunks, tl.load(row.scores + ids, (chunks[:, None] >= 0) & (ids < row.size), -INF)


@triton.jit
def _pick(weights: tl.tensor, draw: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the running total passes `draw`, and how much of it is left on getting there."""
    places, totals = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0)
    # A parallel sum may round up at a place without weight, and a draw may pass them all.
    first = tl.min(tl.where((totals > draw) & (weights > 0), places, weights.shape[0]))
    place = tl.minimum(first, tl.max(tl.where(weights > 0, places, 0)))
    return place, draw - tl.sum(tl.where(places < place, weights, 0.0))


@triton.jit
def _weights(scores: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp((scores - peak) * (1 / temperature))


@triton.jit
def _score_of(row: SampledRow, weight: tl.tensor) -> tl.tensor:
    return row.peak + row.temperature * tl.log(weight)
