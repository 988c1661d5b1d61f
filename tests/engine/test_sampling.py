import numpy as np
import pytest
import torch
import transformers

from nereid.engine.runners import sampler
from nereid.engine.runners.head import CUTS
from nereid.engine.search.draws import NONE_LEFT, NOT_FINITE, Cutoffs
from nereid.engine.search.sampling import Sampler
from nereid.options import Options

# In transformers' order.
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}
CUTOFFS = [
    {},
    *({"top_k": k} for k in (2, 50, 4000, 9999)),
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


def random_logits(size, seed=0):
    return np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)


def chi_squared(tokens, shares):
    expected = shares * len(tokens)
    return ((np.bincount(tokens, minlength=len(shares)) - expected) ** 2 / expected).sum()


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.5])
@pytest.mark.parametrize("banned", [0, 4970])
def test_the_distribution_is_that_of_transformers(temperature, banned):
    logits = random_logits(5000)
    logits[:banned] = -np.inf
    for cutoffs in CUTOFFS:
        values = {"temperature": temperature} | cutoffs
        scores = torch.from_numpy(logits).double()[None]
        for name in filter(values.get, WARPERS):
            scores = WARPERS[name](values[name])(None, scores)
        expected = scores[0].softmax(0).numpy()

        ids, weights = Sampler(Options(**values), 0).candidates(logits)
        assert ids[weights > 0].tolist() == expected.nonzero()[0].tolist(), cutoffs
        np.testing.assert_allclose(weights / weights.sum(), expected[ids], atol=1e-6)


@pytest.mark.parametrize("banned", [0, 4970])
def test_a_batch_on_the_device_is_cut_and_drawn_from_as_each_row_is_on_the_host(banned):
    options = [Options(temperature=t, **cutoffs) for t in (0, 0.3, 2.5) for cutoffs in CUTOFFS]
    samplers = [Sampler(each, seed) for seed, each in enumerate(options)]
    rows = np.stack([random_logits(5000, seed) for seed in range(len(options))])
    rows[:, :banned] = -np.inf
    scores, chosen = torch.tensor(rows), torch.zeros(len(rows), dtype=torch.int32)
    columns = torch.tensor([(*each.cutoffs, each.chance(0, 7)) for each in samplers]).split(1, 1)
    named = dict(zip((*Cutoffs._fields, "chance"), columns, strict=True))
    sampler.choose_best(scores, chosen)
    for cut, names in CUTS.items():
        cut(scores, named["temperature"], *map(named.get, names))
    sampler.choose_at_random(scores, named["temperature"], named["chance"], chosen)
    for each, row, cut_row, token in zip(samplers, rows, scores, chosen, strict=True):
        assert token == each.choose(row, 0, 7), each.cutoffs
        if each.cutoffs.temperature:
            ids, kept = each.candidates(row)[0], np.flatnonzero(cut_row.isfinite())
            assert np.array_equal(kept, ids[ids >= banned]), each.cutoffs


@pytest.mark.parametrize("chance", [0, 1])
def test_the_device_never_draws_a_banned_token_and_says_when_it_has_none(chance):
    rows = [[-np.inf, 0, 0, -np.inf], [-np.inf] * 4, [0, np.nan, 0, 0], [0, np.inf, 0, 0]]
    scores, chosen = torch.tensor(rows), torch.zeros(4, dtype=torch.int32)
    sampler.choose_best(scores, chosen)
    sampler.choose_at_random(scores, torch.ones(4, 1), torch.full((4, 1), chance), chosen)
    assert chosen.tolist() == [1 + chance, NONE_LEFT, NOT_FINITE, NOT_FINITE]


@pytest.mark.parametrize("varies", ["seed", "sequence", "position"])
def test_draws_follow_the_distribution(varies):
    shares, tokens = np.array([0.5, 0.3, 0.15, 0.05], np.float32), []
    for draw in range(4000):
        seed, *place = (draw * (varies == name) for name in ("seed", "sequence", "position"))
        tokens.append(Sampler(Options(temperature=1), seed).choose(np.log(shares), *place))
    assert chi_squared(tokens, shares) < 16.3  # once in a thousand, with 3 degrees of freedom


def test_rejection_sampling_keeps_the_distribution_and_accepts_all_that_it_can():
    ours = np.array([0.45, 0.27, 0.135, 0.045, 0.04, 0.03, 0.03], np.float32)
    theirs = np.array([0.1, 0.4, 0.1, 0.2, 0.1, 0.05, 0.05], np.float32)
    proposals = np.random.default_rng(0).choice(7, 4000, p=theirs / theirs.sum()).tolist()
    options = Options(temperature=1, top_k=4)
    tokens = [
        Sampler(options, seed).choose(np.log(ours), 0, 5, (proposal, np.log(theirs) + 3))
        for seed, proposal in enumerate(proposals)
    ]
    assert chi_squared(tokens, ours[:4] / 0.9) < 16.3
    assert np.equal(tokens, proposals).mean() == pytest.approx(0.1 + 0.3 + 0.1 + 0.05, abs=0.03)


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-40}, {"temperature": 2e-5}, {"top_k": 1}, {"top_p": 0}]
)
def test_extreme_values_are_greedy(options):
    logits = random_logits(1000)
    sampler = Sampler(Options(**{"temperature": 5} | options), 0)
    assert {sampler.choose(logits, 0, position) for position in range(20)} == {logits.argmax()}
