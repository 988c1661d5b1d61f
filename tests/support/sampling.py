"""Checks of a device's sampling against the host's, for plain torch and for the kernels alike."""

from types import SimpleNamespace

import numpy as np
import torch

from nereid.devices.cpu import Cpu
from nereid.engine.runners.device_sampler import DeviceSampler
from nereid.engine.search import penalties
from nereid.engine.search.draws import Draw, Edits
from nereid.engine.search.sampling import Sampler
from nereid.ops.cutoffs import NONE_LEFT, NOT_FINITE, Cutoffs
from nereid.options import Options
from nereid.settings import Settings

CUTOFFS = [
    {},
    *({"top_k": k} for k in (2, 50, 4000, 999_999)),
    *({"top_p": p} for p in (1e-6, 0.5, 0.95)),
    *({"min_p": p} for p in (0.01, 1.0)),
    *({"typical_p": p} for p in (0.01, 0.5, 0.95)),
    *({"epsilon_cutoff": p} for p in (3e-4, 0.99)),
    *({"eta_cutoff": p} for p in (3e-4, 0.3)),
    {"top_k": 50, "top_p": 0.8},
    {"typical_p": 0.7, "min_p": 0.02},
    {"top_k": 900, "top_p": 0.97, "min_p": 1e-3, "typical_p": 0.9}
    | {"epsilon_cutoff": 1e-3, "eta_cutoff": 0.02},
]
# The device sums in float32, so a draw this near the border of two tokens may give either.
ROUNDING = 2e-6


def random_logits(size, seed=0, kind="spread"):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 0.3 if kind == "flat" else 3, size).astype(np.float32)
    if kind == "banned":
        logits[: size - 30] = -np.inf
    elif kind == "tied":
        logits = np.round(logits) - 20 * (seed % 2)
    elif kind == "flat":  # as random weights give them
        logits = torch.tensor(logits).bfloat16().float().numpy()
    elif kind == "clustered":  # as a tokenizer's commonest tokens are
        logits[:100] += 12
    return logits


def choose(sampling, device, logits, draws, size=None):
    """The device's tokens, and its scores afterwards."""
    size = size or len(draws)
    scores = torch.zeros(size + 1, logits.shape[1], device=device)
    chosen = torch.zeros(size, dtype=torch.int32, device=device)
    plain = Cpu(Settings())
    plain.record = lambda work, ops: work
    device_sampler = DeviceSampler(plain, SimpleNamespace(sampling=sampling), scores, chosen)
    scores[: len(draws)] = torch.tensor(logits)
    device_sampler.choose(draws)
    return chosen[: len(draws)].tolist(), scores[: len(draws)].cpu().numpy()


def assert_draws_as_the_host(sampling, device, logits, options, edits=None):
    samplers = [Sampler(each, seed) for seed, each in enumerate(options)]
    edits = edits or [None] * len(options)
    draws = [Draw(0, s.cutoffs, s.chance(0, 7), e) for s, e in zip(samplers, edits, strict=True)]
    tokens, _ = choose(sampling, device, logits, draws)
    for sampler, draw, scores, token in zip(samplers, draws, logits.copy(), tokens, strict=True):
        penalties.apply(draw.edits or Edits(), scores)
        if token != (expected := sampler.choose(scores, 0, 7)):
            assert draw.cutoffs.temperature, (token, expected)
            ids, weights = sampler.candidates(scores)
            borders = weights.cumsum(dtype=np.float64) / weights.sum(dtype=np.float64)
            first, last = borders.searchsorted([draw.chance - ROUNDING, draw.chance + ROUNDING])
            assert token in ids[first : last + 1], (draw.cutoffs, token, expected)


def assert_cuts_where_the_host_does(sampling, device, logits, options):
    """Draws the least likely token that the host keeps, which any other cut would move or lose."""
    draws, expected = [], []
    for scores, each in zip(logits, options, strict=True):
        sampler = Sampler(each, 0)
        ids, weights = sampler.candidates(scores)
        shares = weights / weights.sum(dtype=np.float64)
        least = np.where(shares > 2 * ROUNDING, shares, 2).argmin()
        draws.append(Draw(0, sampler.cutoffs, shares[:least].sum(dtype=float) + shares[least] / 2))
        expected.append(ids[least])
    assert choose(sampling, device, logits, draws)[0] == expected


def random_edits(size, seed, seen=200):
    random = np.random.default_rng(seed)

    def entries(count, amounts):
        ids = random.permutation(size)[:count]
        return np.stack([ids, random.choice(amounts, len(ids))], 1).astype(np.float32)

    bias = entries(40, [-np.inf, -3, 0.5, 8])
    allowed = random.integers(-(2**31), 2**31, -(-size // 32), np.int32)
    return [
        None,
        Edits([bias, bias[:7]], entries(seen, [0, 1, 2, 9]), (1.3, 0.5, 0.3), allowed),
        Edits(seen=entries(seen, [0, 3]), penalties=(0.7, 0, 0)),
        Edits(allowed=allowed),
        Edits([entries(seen, [1, -1])], entries(1, [5]), (1, -0.1, 0.7)),
    ][seed % 5]


def assert_edits_as_the_host(sampling, device, size, rows, seen):
    logits = np.stack([random_logits(size, seed, "tied") for seed in range(rows)])
    draws = [Draw(0, edits=random_edits(size, seed, seen)) for seed in range(rows)]
    tokens, scores = choose(sampling, device, logits, draws, size=rows + 1)
    for row, draw in zip(logits, draws, strict=True):
        penalties.apply(draw.edits or Edits(), row)
    np.testing.assert_array_equal(scores, logits)
    assert tokens == logits.argmax(1).tolist()


def assert_faults_are_marked_and_bans_kept(sampling, device):
    inf, nan, least = np.inf, np.nan, np.finfo(np.float32).min
    rows = [[-inf, 0, 0, -inf], [-inf] * 4, [0, nan, 0, 0], [0, inf, 0, 0], [least, 1e38, 1e38, 0]]
    logits = np.array(rows, np.float32)
    for cutoffs in (Cutoffs(), Cutoffs(1), Cutoffs(1, 3, 0.9), Cutoffs(1, 0, 1e-50, 0.1, 0.9)):
        for chance in (0, 1) if cutoffs.temperature else (0,):
            tokens, _ = choose(sampling, device, logits, [Draw(0, cutoffs, chance)] * len(rows))
            assert tokens == [1 + chance, NONE_LEFT, NOT_FINITE, NOT_FINITE, 1 + chance], cutoffs


def every_option(temperatures):
    return [Options(temperature=t, **cutoffs) for t in temperatures for cutoffs in CUTOFFS]
