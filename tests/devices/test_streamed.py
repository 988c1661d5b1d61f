"""CUDA, NPU and XPU's one adapter, against stand-ins whose graphs replay captured buffers."""

import json

import pytest
import torch

from nereid import LLM, StartupError
from nereid.devices import nvidia_driver, open_device
from nereid.devices.streamed import Cuda, Npu, Xpu
from nereid.engine.memory import pool_size
from nereid.engine.runners.buckets import PackedBuckets, StepCapacity
from nereid.engine.sequence import Segment
from nereid.model.checkpoint import open_checkpoint
from nereid.ops.static import StaticOps
from nereid.options import Options
from nereid.settings import Settings
from standins.streamed import install
from support.loras import check_batch
from support.models import random_ids
from support.traffic import assert_alike, mixed_requests, read_trace

SMALL = {"max_batch_size": 16, "max_prefill_tokens": 64, "max_buckets": 8}


@pytest.mark.parametrize("kind", ["cuda", "npu", "xpu"])
def test_auto_finds_the_device_and_its_graphs_give_the_cpus_replies(
    kind, tiny, monkeypatch, tmp_path
):
    requests, trace = mixed_requests(16), tmp_path / "steps.jsonl"
    expected = LLM(str(tiny[0])).generate_many(requests)
    vendor = install(monkeypatch, kind)
    llm = LLM(str(tiny[0]), step_trace=str(trace), **SMALL)
    vendor.replays = vendor.waits = 0
    assert_alike(llm.generate_many(requests), expected)
    steps = read_trace(trace)
    assert min(vendor.replays, vendor.waits) >= len(steps)
    assert vendor.pools == {(0, 1)}
    assert {(step["graphs"], step["memory_bytes"]) for step in steps} == {
        (steps[0]["graphs"], 12345)
    }
    assert steps[0]["graphs"] > 8


def test_graphs_follow_the_adapters_that_take_turns_in_a_slot(tiny, adapters, monkeypatch):
    folder, models = adapters
    install(monkeypatch, "xpu")
    paths = {name: folder / name for name in models if name}
    llm = LLM(str(tiny[0]), lora=paths, max_loras=1, warmup_seconds=0, **SMALL)
    check_batch(llm, models, speculation="off")


def test_a_graph_is_captured_in_pieces_around_work_on_the_host(monkeypatch):
    install(monkeypatch, "cuda")
    device, x, out, seen = open_device(Settings()), torch.ones(3), torch.zeros(3), []
    ops = device.ops(torch.float32)

    def on_host(values):
        seen.append(values.tolist())
        values += sum(seen[-1])

    replay = device.record(lambda: out.copy_(ops.on_host(on_host, x * 2) * 10), ops)
    x += torch.arange(3)
    replay()
    assert (seen, device.graph_count) == ([[2, 2, 2], [2, 4, 6]], 2)
    assert out.tolist() == [140, 160, 180]


@pytest.mark.parametrize(
    ("setting", "share"), [({"graphs": "off"}, 0), ({"graph_prompts": False}, 1)]
)
def test_graphs_can_be_limited(tiny, monkeypatch, setting, share):
    vendor = install(monkeypatch, "xpu")
    llm = LLM(str(tiny[0]), **SMALL | setting)
    vendor.replays = 0
    llm.generate(random_ids(9), max_tokens=2, speculation="off")
    # The head for each of two tokens, and the second one's step.
    assert vendor.replays == 3 * share


def test_ranks_and_replicas_take_consecutive_devices(monkeypatch):
    vendor = install(monkeypatch, "cuda", count=5)
    open_device(Settings(device="cuda:1"), group=1, groups=2, rank=1, ranks=2)
    assert vendor.current == 4
    with pytest.raises(StartupError, match="5 of that kind can be seen, and 4 are needed from"):
        open_device(Settings(device="cuda:2"), groups=2, ranks=2)


@pytest.mark.parametrize("kind", ["cuda", "hpu", "npu", "xpu", "tt"])
def test_a_device_that_is_asked_for_and_missing_is_an_error(kind):
    with pytest.raises(StartupError, match=f"device '{kind}:77' is not available: "):
        open_device(Settings(device=f"{kind}:77"))


def test_collectives_are_backends_that_torch_names():
    defaults = torch.distributed.Backend.default_device_backend_map
    assert (Cuda.collectives, Xpu.collectives) == (defaults["cuda"], defaults["xpu"])
    assert Npu.collectives == "hccl"


def test_the_pool_takes_the_free_memory_that_weights_and_work_leave(tiny, monkeypatch):
    spec, vendor = open_checkpoint(str(tiny[0])).spec, install(monkeypatch, "cuda")
    ops = StaticOps(torch.device("meta"), torch.float16)
    ops.layout = "packed"

    def pool_bytes(free, weights=0, **changes):
        vendor.free, device = free, open_device(Settings(max_batch_size=4000, **changes))
        return pool_size(device, ops, spec, weights).pages * 16 * 2 * spec.cache.token_values

    usual = pool_bytes(2e8)
    assert 0 < usual < 0.9 * 2e8
    assert pool_bytes(3e8) - usual == pytest.approx(0.9e8, rel=1e-3)
    assert pool_bytes(2e8, memory_share=1) - usual == pytest.approx(0.2e8, rel=1e-3)
    # The stand-in has twice as much as is free.
    assert pool_bytes(2e8, total_memory_share=0.45) == pytest.approx(usual, rel=1e-3)
    with pytest.raises(StartupError, match=r"asks for 0\.6 of 0\.4 GiB, but 0\.2 GiB is free"):
        pool_bytes(2e8, total_memory_share=0.6)
    assert usual - pool_bytes(2e8, 10**7) == pytest.approx(1e7, rel=1e-3)
    with pytest.raises(StartupError, match="too little memory"):
        pool_bytes(2e8, 2 * 10**8)


def test_a_draft_model_and_its_pool_come_out_of_the_same_share(tiny, monkeypatch):
    vendor, folder = install(monkeypatch, "cuda"), str(tiny[0])
    settings = SMALL | {"warmup_seconds": 0, "max_batch_size": 1000, "shapes": "static"}
    vendor.free = 2 * 10**8
    alone = LLM(folder, **settings)._engine.runner.page_count
    engine = LLM(folder, draft_model=folder, **settings)._engine
    assert 0.5 * alone < engine.runner.page_count == engine._speculator._runner.page_count < alone


def test_a_vendors_package_that_is_broken_is_named_even_by_auto(monkeypatch):
    def fail():
        raise ImportError("libascend.so: cannot open shared object file")

    monkeypatch.setattr(Npu, "module", fail)
    with pytest.raises(StartupError, match=r"device 'npu' is not available: libascend\.so"):
        open_device(Settings())


def test_a_step_goes_to_the_engines_device_whichever_is_current(tiny, monkeypatch):
    vendor = install(monkeypatch, "cuda", count=2)
    llm = LLM(str(tiny[0]), device="cuda:1", warmup_seconds=0, **SMALL)
    llm._engine.submit("a", [5], Options(max_tokens=3, ignore_eos=True, speculation="off"))
    while llm._engine.busy:  # the last step only draws, for a pass that was launched ahead
        vendor.current = 0
        llm._engine.step()
        assert vendor.current == 1


@pytest.mark.parametrize("kind", ["cpu", "npu"])
def test_a_window_of_steps_is_profiled(kind, tiny, monkeypatch, tmp_path):
    install(monkeypatch, "npu")
    window = {"profile_wait": 2, "profile_steps": 3, "profile_dir": str(tmp_path / "new")}
    llm = LLM(str(tiny[0]), device=kind, speculation="off", **window, **SMALL)
    llm.generate(random_ids(9), max_tokens=5, ignore_eos=True)
    assert not list(tmp_path.glob("new/*"))
    llm.generate(random_ids(9), max_tokens=9, ignore_eos=True)
    (profile,) = tmp_path.glob("new/replica0-rank0*.json")
    names = {event.get("name", "") for event in json.loads(profile.read_text())["traceEvents"]}
    assert {name for name in names if "ProfilerStep" in name} == {
        f"ProfilerStep#{step}" for step in (3, 4, 5)
    }


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_a_card_that_only_emulates_bfloat16_gets_float16(monkeypatch, kind):
    install(monkeypatch, kind, has_bfloat16=False)
    assert open_device(Settings()).dtype(torch.bfloat16) == torch.float16


def test_without_a_c_compiler_plain_torch_serves_and_says_why(monkeypatch, caplog):
    from triton.runtime.driver import DriverConfig

    def build(config):
        raise RuntimeError("Failed to find C compiler.")

    install(monkeypatch, "cuda")
    monkeypatch.setattr(Cuda.module(), "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(DriverConfig, "active", property(build))
    assert type(open_device(Settings()).ops(torch.float32)) is StaticOps
    assert "need a C compiler and Python.h" in caplog.text


def test_a_gpu_that_torch_cannot_use_is_named(monkeypatch, caplog, tmp_path):
    install(monkeypatch, "cuda", count=0)
    monkeypatch.setattr(nvidia_driver, "CARDS", tmp_path)
    monkeypatch.setattr(nvidia_driver, "DRIVER", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    open_device(Settings())
    (tmp_path / "nvidia0").touch()
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.54.03 ")
    open_device(Settings(device="cpu"))
    assert not caplog.text
    assert open_device(Settings()).kind == "cpu"
    assert "GPU CANNOT BE USED" in caplog.text
    with pytest.raises(StartupError, match=r"built for CUDA 13\.0, and the driver is 535\.54\.03;"):
        open_device(Settings(device="cuda"))


@pytest.mark.parametrize(
    ("kind", "gib", "given", "limits"),
    [
        ("cuda", 8, {}, (64, 1024)),
        ("cuda", 23, {}, (128, 2048)),
        ("cuda", 78, {}, (1024, 8192)),
        ("cuda", 78, {"max_batch_size": 64}, (64, 8192)),
        ("npu", 60, {"max_prefill_tokens": 100}, (128, 100)),
    ],
)
def test_a_steps_limits_follow_the_devices_memory(monkeypatch, kind, gib, given, limits):
    install(monkeypatch, kind, free=gib << 30)
    settings = open_device(Settings(**given)).settings
    assert (settings.batch_size, settings.prefill_tokens) == limits


@pytest.mark.parametrize(("streams", "tokens"), [(64, 1024), (256, 4096), (1024, 8192)])
def test_a_full_chunk_or_batch_is_not_padded(streams, tokens):
    settings = Settings(max_batch_size=streams, max_prefill_tokens=tokens)
    buckets = PackedBuckets(settings, StepCapacity.of(settings, 8192, 4096))

    def padded(*lengths):
        return buckets.plan([Segment([], 0, [0] * rows, 1) for rows in lengths])[0].bucket.rows

    assert (padded(tokens), padded(*[1] * streams)) == (tokens, streams)
    assert all(padded(rows) <= 1.125 * rows + 8 for rows in range(2, tokens + streams, 7))
