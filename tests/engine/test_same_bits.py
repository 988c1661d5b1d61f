"""On the CPU kernels, nothing about the load changes a bit of a reply, in any precision."""

import pytest
import torch

from nereid import LLM
from nereid.model.families import FAMILIES
from support.kernels import X86_SETS
from support.models import random_ids, save_tiny

PRECISIONS = {
    "bfloat16": {},
    "int8": {"quantize": "int8"},
    "W8A8": {"quantize": "int8", "int8_activations": True},
    "int4 and int8 KV": {"quantize": "int4", "kv_precision": "int8"},
}
SHARED = {"max_tokens": 24, "ignore_eos": True, "num_top_log_probs": 3, "return_log_probs": True}
REQUESTS = [
    ((random_ids(7, seed % 3) * 20)[: 5 + 17 * seed], {"temperature": seed % 2, "seed": seed})
    for seed in range(7)
]
FORKING = [
    (REQUESTS[2][0], {"beam_width": 3, "num_return_sequences": 3}),
    (REQUESTS[3][0], {"temperature": 1, "seed": 5, "num_return_sequences": 3}),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("bits"), hidden_size=64, intermediate_size=96)
    return str(folder)


def bits(replies):
    sequences = [each for reply in replies for each in (reply, *reply.others)]
    return [(each.token_ids, each.log_probs, each.top_log_probs) for each in sequences]


def check_same_bits(folder, requests, **settings):
    quiet = LLM(folder, speculation="off", threads=1, **settings)
    alone = [
        quiet.generate(prompt, cache_salt=str(index), **SHARED | options)
        for index, (prompt, options) in enumerate(requests)
    ]
    assert bits(quiet.generate_many(requests, **SHARED)) == bits(alone)

    cramped = LLM(folder, kv_cache_tokens=208, max_prefill_tokens=11, threads=3, **settings)
    for speculation in ("off", "auto", "ngram", "jacobi", "lookahead"):
        assert bits(cramped.generate_many(requests, speculation=speculation, **SHARED)) == bits(
            alone
        )
    guessed = [
        (prompt, options | {"draft_input_ids": reply.token_ids[:19]})
        for (prompt, options), reply in zip(requests, alone, strict=True)
    ]
    assert bits(cramped.generate_many(guessed, **SHARED)) == bits(alone)
    stats = cramped._engine.stats()
    assert min(stats.preemptions_total, stats.cached_tokens_total, stats.accepted_tokens_total) > 0


@pytest.fixture(autouse=True)
def _keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_in_each_precision(folder, precision, kernels):
    check_same_bits(folder, REQUESTS, dtype="bfloat16", kernels=kernels, **PRECISIONS[precision])


@pytest.mark.kernels(X86_SETS)
def test_on_each_instruction_set(folder, kernels):
    settings = {"quantize": "int4", "int8_activations": True}
    check_same_bits(folder, REQUESTS, dtype="bfloat16", kernels=kernels, **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_in_each_family_with_beams_and_samples(family, tmp_path):
    save_tiny(tmp_path, family)
    check_same_bits(str(tmp_path), [*FORKING, *REQUESTS], dtype="bfloat16")
