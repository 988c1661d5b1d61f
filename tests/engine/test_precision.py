"""SmolLM2 in bfloat16 on the tuned kernels."""

import pytest
import torch
import transformers

from nereid import LLM
from support.logits import all_logits, make_engine
from support.models import PASSAGE, SMOL


def divergence(truth, logits):
    truth, logits = truth.double().log_softmax(-1), logits.double().log_softmax(-1)
    return float((truth.exp() * (truth - logits)).sum(-1).mean())


@pytest.fixture(scope="module")
def teacher(smol, smol_tokenizer):
    ids = torch.tensor([smol_tokenizer.encode(PASSAGE)[:72]])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    with torch.no_grad():
        truth = smol(ids).logits[0]
        return ids[0].tolist(), truth, divergence(truth, theirs(ids).logits[0])


def test_divergence_from_float32_is_within_twice_that_of_transformers(teacher, kernels):
    ids, truth, theirs = teacher
    runner = make_engine(SMOL, dtype="bfloat16", kernels=kernels, kv_cache_tokens=256).runner
    ours = divergence(truth, torch.from_numpy(all_logits(runner, [ids], [64])[0]))
    print(f"{kernels}: KL {ours:.2e}, transformers' bfloat16 {theirs:.2e}")
    assert 0 < ours <= 2 * theirs


def test_replies_have_the_same_bits_alone_batched_chunked_cached_and_preempted():
    requests = [
        (PASSAGE[: 60 + 45 * i], {"temperature": i % 2, "top_p": 0.9, "seed": i}) for i in range(6)
    ]
    shared = {"max_tokens": 40, "ignore_eos": True, "return_log_probs": True}

    def bits(replies):
        return [(reply.token_ids, reply.log_probs) for reply in replies]

    roomy = LLM(SMOL, kv_cache_tokens=4096)
    alone = []
    for prompt, options in requests:
        roomy._engine._scheduler.start_over()
        alone.append(roomy.generate(prompt, **options, **shared))
    assert not any(reply.cached_tokens for reply in alone)

    cached = roomy.generate_many(requests, **shared)
    assert cached[-1].cached_tokens
    assert bits(cached) == bits(alone)

    cramped = LLM(SMOL, kv_cache_tokens=208, max_prefill_tokens=11, threads=3)
    assert bits(cramped.generate_many(requests, **shared)) == bits(alone)
    assert cramped._engine.stats().preemptions_total
