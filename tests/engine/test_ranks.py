"""Tensor parallelism over gloo, in one's own process."""

import gc
import os

import psutil
import pytest
import torch

from nereid import LLM, StartupError
from nereid.engine.runners.batches import make_batch
from nereid.engine.sequence import Segment
from nereid.errors import Unavailable
from nereid.model.checkpoint import open_checkpoint
from nereid.model.shard import Shard
from nereid.model.weights.stored import StoredTensor
from nereid.ops.reference import ReferenceOps
from support.logits import load_decoder
from support.models import random_ids, save_tiny
from support.ranks import in_lockstep
from support.server import is_alive, wait_until
from support.traffic import assert_alike, mixed_requests, read_trace

CPU = torch.device("cpu")
UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 192}


def followers():
    return [p for p in psutil.Process().children() if "follower" in " ".join(p.cmdline())]


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", UNEVEN | {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
        ("gpt2", {}),
    ],
)
def test_shards_add_up_to_the_model_and_each_reads_only_its_own(
    family, overrides, count, tmp_path, monkeypatch
):
    model, ids = save_tiny(tmp_path, family, **overrides), random_ids(20)
    read, sizes = StoredTensor.read, []
    monkeypatch.setattr(StoredTensor, "read", lambda *args: sizes.append(read(*args)) or sizes[-1])

    def run(rank, add_up):
        checkpoint, ops = open_checkpoint(str(tmp_path)), ReferenceOps(CPU, torch.float32)
        decoder = load_decoder(checkpoint.spec, checkpoint.weights, ops, Shard(rank, count, add_up))
        batch = make_batch([Segment([0, 1], 0, [0] * 20 if rank else ids, 20)], CPU)
        return ops.linear(decoder.forward(batch, decoder.make_cache(2))[0], decoder.head)

    expected = model(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(in_lockstep(run, count)[0], expected, atol=2e-4, rtol=0)
    assert sum(tensor.numel() for tensor in sizes) < 1.2 * model.num_parameters()


def test_two_ranks_in_static_shapes_give_one_ranks_replies_until_one_dies(tiny, tmp_path, caplog):
    requests, trace = mixed_requests(14), tmp_path / "steps.jsonl"
    environment = dict(os.environ)
    settings = {"shapes": "static", "max_buckets": 8, "draft_model": str(tiny[0])}
    llm = LLM(str(tiny[0]), tensor_parallel=2, step_trace=str(trace), **settings)
    assert_alike(llm.generate_many(requests), LLM(str(tiny[0])).generate_many(requests))
    assert {step["rank"] for step in read_trace(trace)} == {0, 1}
    with pytest.raises(StartupError, match="already has a process group"):
        LLM(str(tiny[0]), tensor_parallel=2)
    (follower,) = followers()
    follower.kill()
    wait_until(lambda: not is_alive(follower) and "rank 1 has died" in caplog.messages)
    with pytest.raises(Unavailable, match=r"rank.* has died"):
        llm.generate([5])
    del llm
    gc.collect()
    assert not torch.distributed.is_initialized()
    assert os.environ == environment
    assert caplog.messages.count("rank 1 has died") == 1


def test_more_ranks_than_heads_are_refused_and_none_is_left(tiny):
    with pytest.raises(StartupError, match="--tensor-parallel 5 is over its 4 heads"):
        LLM(str(tiny[0]), tensor_parallel=5)
    assert not followers()
