"""The start-up checks, on the CUDA kernels."""

import pytest
import torch

from nereid import LLM
from nereid.engine.checks.sampling import check_sampling
from nereid.ops.sampling import Sampling
from support.logits import make_engine
from support.models import greedy, random_ids, save_tiny

SMALL = {"device": "cuda", "kv_cache_tokens": 1024, "max_batch_size": 4, "weight_cache": "off"}
SMALL |= {"max_prefill_tokens": 32, "max_buckets": 4, "check_kernels": True}


needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow to interpret")


@pytest.mark.parametrize("broken", [None, "add", "penalize", "forbid", "choose_best"])
def test_each_sampling_kernel_is_checked(device, monkeypatch, broken):
    from nereid.ops.cuda import CudaOps

    ops = CudaOps(device, torch.float32)
    if broken:
        monkeypatch.setattr(type(ops.sampling), broken, lambda *arguments: None)
    assert bool(check_sampling(ops, 100).fault) == bool(broken)
    assert type(CudaOps.without({"sampling"}).sampling) is Sampling


@needs_a_gpu
@pytest.mark.parametrize(
    ("family", "precision"),
    [
        ("qwen3_5_moe_text", {}),
        ("gemma4_text", {"kv_precision": "int8"}),
        ("deepseek_v3", {"quantize": "int8", "int8_activations": True}),
        ("llama", {"quantize": "fp8"}),
    ],
)
def test_sound_kernels_and_graphs_raise_no_alarm(tmp_path, family, precision):
    if precision.get("quantize") == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("it needs sm_89")
    save_tiny(tmp_path, family, intermediate_size=96)
    engine = make_engine(tmp_path, **SMALL, **precision, dtype="bfloat16", warmup_seconds=0)
    assert {"linear", "attend", "sampling", "graphs"} <= {finding.op for finding in engine.findings}
    assert not [finding for finding in engine.findings if finding.fault]


@needs_a_gpu
@pytest.mark.parametrize(
    ("op", "family"), [("linear", "llama"), ("attend", "llama"), ("experts", "mixtral")]
)
def test_a_wrong_kernel_gives_way_to_plain_torch(tmp_path, monkeypatch, caplog, op, family):
    from nereid.ops.cuda import CudaOps

    model, sound, prompt = save_tiny(tmp_path, family), getattr(CudaOps, op), random_ids(40)
    monkeypatch.setattr(CudaOps, op, lambda *arguments, **named: sound(*arguments, **named) * 1.01)
    with caplog.at_level("INFO"):
        llm = LLM(str(tmp_path), **SMALL)
    assert "Triton-language kernels, but plain torch for " + op in caplog.text
    assert llm._engine.stats().kernels_replaced == 1
    reply = llm.generate(prompt, max_tokens=16, ignore_eos=True)
    assert reply.token_ids == greedy(model, prompt, 16, eos_token_id=None)
