import numpy as np
import pytest
import torch
import transformers

from nereid.engine.search.sampling import Sampler
from nereid.ops.sampling import Sampling
from nereid.options import Options
from support import sampling as checks
from support.sampling import CUTOFFS, random_logits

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


@pytest.mark.parametrize("kind", ["spread", "banned", "tied", "flat", "clustered"])
@pytest.mark.parametrize("has_small_top_k", [False, True])
def test_a_batch_on_the_device_is_cut_and_drawn_from_as_on_the_host(kind, has_small_top_k):
    options = checks.every_option([0.3, 2.5])
    if has_small_top_k:  # for which there is a quicker way
        options = [o for o in options if 0 < (o.top_k or 0) < 99 or not (o.top_k or o.top_p)]
    logits = np.stack([random_logits(5000, seed, kind) for seed in range(len(options))])
    checks.assert_cuts_where_the_host_does(Sampling(), "cpu", logits, options)
    options[::4] = [Options(temperature=0)] * len(options[::4])
    edits = [checks.random_edits(5000, seed) for seed in range(len(options))]
    checks.assert_draws_as_the_host(Sampling(), "cpu", logits, options, edits)


@pytest.mark.parametrize("seen", [1, 5000], ids=["one round", "several rounds"])
def test_the_device_edits_scores_as_the_host_does(seen):
    checks.assert_edits_as_the_host(Sampling(), "cpu", 5003, rows=15, seen=seen)


def test_the_device_never_draws_a_banned_token_and_says_when_it_has_none():
    checks.assert_faults_are_marked_and_bans_kept(Sampling(), "cpu")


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
