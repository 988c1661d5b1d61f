"""Requests of every kind for a tiny model, and how their replies are compared."""

import json
import random

import numpy as np

from support.models import random_ids

KINDS = [
    {},
    {"speculation": "off"},
    {"speculation": "ngram"},
    {"speculation": "lookahead", "draft_length": 40},
    {"temperature": 0.8},
    {"temperature": 1.2, "top_k": 30, "top_p": 0.9, "min_p": 0.02, "speculation": "ngram"},
    {"temperature": 1, "typical_p": 0.8, "epsilon_cutoff": 1e-3, "eta_cutoff": 0.01},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2},
    {"logit_bias_ids": [2, 7], "logit_bias_weights": [9, 3], "min_tokens": 1},
    {"num_top_log_probs": 3, "return_prompt_log_probs": True},
    {"num_top_log_probs": 20, "stop_token_ids": list(range(3, 35))},
    {"num_return_sequences": 3, "temperature": 1},
    {"beam_width": 3},
    {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "(ab|cd){2,9}"},
]


def mixed_requests(count, longest=200):
    """Some prompts share a start, and some repeat themselves, so that drafts are made."""
    choices, requests = random.Random(count), []
    for seed in range(count):
        length = choices.choice([1, 5, 16, 17, 33, 70, longest])
        prompt = (random_ids(choices.choice([6, longest]), seed % 9) * longest)[:length]
        common = {"seed": seed, "max_tokens": choices.randint(1, 20), "return_log_probs": True}
        requests.append((prompt, common | KINDS[seed % len(KINDS)]))
    return requests


def assert_alike(replies, expected, tolerance=1e-3):
    """The same tokens, and log probabilities but for rounding."""
    pairs = zip(replies, expected, strict=True)
    for index, (reply, wanted) in enumerate(pairs):
        for one, other in zip([reply, *reply.others], [wanted, *wanted.others], strict=True):
            assert (one.token_ids, one.text) == (other.token_ids, other.text), index
            assert one.finish_reason == other.finish_reason, index
            np.testing.assert_allclose(_figures(one), _figures(other), atol=tolerance)


def _figures(reply):
    tops = [value for place in reply.top_log_probs for value in place.values()]
    return [*reply.log_probs, *reply.prompt_log_probs, *tops]


def read_trace(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def wait_for_masks(engine):
    """Has steps wait for every grammar's mask, however busy the machine is."""
    engine._grammars.patience, engine._grammars.renew_patience = 999, lambda seconds: None
