import numpy as np
import pytest
import torch
import transformers

from nereid.engine.sampling import Sampler
from nereid.options import Options


def random_logits(size, seed=0):
    return np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.5])
@pytest.mark.parametrize("top_k", [0, 2, 50, 4000, 9999])
@pytest.mark.parametrize("top_p", [1e-6, 0.5, 0.95, 1.0])
def test_the_distribution_is_that_of_transformers(temperature, top_k, top_p):
    logits = random_logits(5000)
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
    scores = torch.from_numpy(logits).double()[None]
    expected = transformers.LogitsProcessorList(warpers)(None, scores)[0].softmax(0).numpy()

    options = Options(temperature=temperature, top_k=top_k, top_p=top_p)
    ids, weights = Sampler(options, []).candidates(logits)
    assert ids.tolist() == expected.nonzero()[0].tolist()
    np.testing.assert_allclose(weights / weights.sum(), expected[ids], atol=1e-6)


@pytest.mark.parametrize("varies", ["seed", "position"])
def test_draws_follow_the_distribution(varies):
    shares, draws = np.array([0.5, 0.3, 0.15, 0.05], np.float32), 4000
    tokens = [
        Sampler(Options(temperature=1, seed=i * (varies == "seed")), []).choose(
            np.log(shares), i * (varies == "position"), []
        )
        for i in range(draws)
    ]
    chi_squared = ((np.bincount(tokens) - shares * draws) ** 2 / (shares * draws)).sum()
    assert chi_squared < 16.3  # exceeded once in a thousand, with three degrees of freedom


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-40}, {"temperature": 2e-5}, {"top_k": 1}, {"top_p": 0}]
)
def test_extreme_values_are_greedy(options):
    logits = random_logits(1000)
    sampler = Sampler(Options(**{"temperature": 5} | options), [])
    assert {sampler.choose(logits, position, []) for position in range(20)} == {logits.argmax()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0),
        ({"presence_penalty": 0.4}, 0),
        ({"presence_penalty": 1.1}, 2),
        ({"frequency_penalty": 0.4}, 1),
        ({"frequency_penalty": 0.7}, 2),
    ],
)
def test_presence_and_frequency_count_the_reply_and_not_the_prompt(options, expected):
    sampler = Sampler(Options(**options), prompt=[2, 2, 2])
    for token in (0, 0, 0, 1):
        sampler.keep(token)
    assert sampler.choose(np.array([3, 2.5, 2], np.float32), 7, []) == expected


def test_a_banned_token_is_never_drawn():
    sampler = Sampler(Options(temperature=100, top_k=3, seed=1), [])
    logits = np.array([50, 0, 0], np.float32)
    assert {sampler.choose(logits, position, [0]) for position in range(50)} == {1, 2}
