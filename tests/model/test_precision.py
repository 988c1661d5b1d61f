"""SmolLM2 in bfloat16 and in integers on the tuned kernels."""

from pydoc_data.topics import topics

import gguf
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from nereid import LLM
from nereid.ops.cpu import CpuOps
from nereid.ops.quantize import format_for, quantize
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


def test_int8_costs_under_a_percent_in_perplexity(smol, smol_tokenizer):
    texts = [PASSAGE, *(" ".join(topics[name].split()[:200]) for name in ("objects", "execmodel"))]
    sequences = [smol_tokenizer.encode(text)[:160] for text in texts]
    with torch.no_grad():
        truth = torch.cat([smol(torch.tensor([ids])).logits[0, :-1] for ids in sequences])
    runner = make_engine(SMOL, quantize="int8", kv_cache_tokens=1024).runner
    ours = torch.cat([torch.from_numpy(own[:-1]) for own in all_logits(runner, sequences, [64])])
    following = torch.tensor([token for ids in sequences for token in ids[1:]])
    ratio = (cross_entropy(ours, following) - cross_entropy(truth, following)).exp()
    print(f"perplexity {ratio:.4f} times float32's, KL {divergence(truth, ours):.2e}")
    assert ratio < 1.01
    assert 1e-3 < divergence(truth, ours) < 1e-2


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("inputs", [64, 48, 37])
def test_any_width_is_rounded_row_by_row(precision, inputs):
    weight = torch.randn(20, inputs, generator=torch.Generator().manual_seed(0))
    weight[3] = 0
    format = format_for(precision, inputs)
    rounded = quantize(weight, format).dequantize()
    assert (rounded - weight).norm() < {8: 0.01, 4: 0.1}[format.bits] * weight.norm()
    assert torch.equal(quantize(weight[5:9], format).dequantize(), rounded[5:9])


def test_int4_is_nearer_than_q4_0_in_the_same_space(smol):
    weight = smol.model.layers[7].mlp.down_proj.weight.detach()
    kind = gguf.GGMLQuantizationType.Q4_0
    packed = gguf.quantize(weight.numpy(), kind)
    theirs = torch.from_numpy(gguf.dequantize(packed, kind))
    ours = quantize(weight, format_for("int4", weight.shape[1]))
    assert (ours.dequantize() - weight).norm() < (theirs - weight).norm()
    assert CpuOps(torch.bfloat16, "auto", 1).matrix(ours).data.nbytes == packed.nbytes
