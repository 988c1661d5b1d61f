"""Start-up compares kernels and graphs with plain torch, and does without those that are wrong."""

import pytest

from nereid import LLM
from nereid.devices import open_device
from nereid.devices.base import Device
from nereid.engine.checks import graphs
from nereid.engine.loading import LoadedModel
from nereid.engine.ranks import leader
from nereid.engine.runners.factory import make_runner
from nereid.errors import StartupError
from nereid.model.checkpoint import open_checkpoint
from nereid.model.families import FAMILIES
from nereid.ops import cpu
from nereid.ops.interface import ARITHMETIC_OPS
from nereid.processes import start_module
from nereid.settings import Settings
from standins.graphs import Tape
from standins.streamed import install
from support.images import RECIPES, save_tiny_vision
from support.logits import make_engine
from support.models import WRAPPED, greedy, random_ids, save_tiny

SMALL = {"max_batch_size": 4, "max_prefill_tokens": 16, "max_buckets": 4, "check_kernels": True}
# A family that calls each op.
CALLERS = {"per_head": "deepseek_v3", "experts": "mixtral"}
CALLERS |= dict.fromkeys(["gate", "convolve", "recur"], "qwen3_5_text")
PROMPT = random_ids(20)
BROKEN_FOLLOWER = """
from nereid.engine.ranks import follower
from nereid.ops import cpu

sound, best = cpu.CpuOps.norm, cpu.instruction_sets()[0]

def norm(ops, *rest, **named):
    result = sound(ops, *rest, **named)
    return 2 * result if ops.instruction_set == best else result

cpu.CpuOps.norm = norm
follower.main()
"""


def reply(llm):
    return llm.generate(PROMPT, max_tokens=8, ignore_eos=True).token_ids


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - WRAPPED.keys()))
def test_sound_kernels_raise_no_alarm(tmp_path, family):
    save_tiny(tmp_path, family)
    coarse = {"dtype": "bfloat16", "quantize": "int8", "int8_activations": True}
    for precision in {}, coarse | {"kv_precision": "int8"}:
        engine = make_engine(tmp_path, check_kernels=True, **precision)
        assert {"norm", "linear", "attend"} <= {finding.op for finding in engine.findings}
        assert max(finding.error for finding in engine.findings) < (0.04 if precision else 1e-4)
        assert engine.stats().kernels_replaced == 0


@pytest.mark.parametrize("op", ARITHMETIC_OPS)
def test_a_kernel_that_is_wrong_in_one_row_gives_way_to_the_next_set(
    tmp_path, monkeypatch, caplog, op
):
    model, sound = save_tiny(tmp_path, CALLERS.get(op, "llama")), getattr(cpu.CpuOps, op)
    best, *others = cpu.instruction_sets()

    def broken(ops, *arguments, **options):
        result = sound(ops, *arguments, **options)
        if ops.instruction_set == best and len(result) > 32:
            result[32] = 0
        return result

    monkeypatch.setattr(cpu.CpuOps, op, broken)
    with caplog.at_level("INFO"):
        llm = LLM(str(tmp_path), check_kernels=True)
    assert f": {op} (" in caplog.text
    assert f"({[*others, 'reference'][0]} " in caplog.text
    assert llm._engine.stats().kernels_replaced == 1
    assert reply(llm) == greedy(model, PROMPT, 8, eos_token_id=None)


def test_a_kernel_that_fails_in_every_set_gives_way_to_the_reference(tiny, monkeypatch, caplog):
    def fail(*arguments, **options):
        raise RuntimeError("at 3:4:\n  x = y\nout of registers")

    monkeypatch.setattr(cpu.CpuOps, "activate", fail)
    with caplog.at_level("INFO"):
        llm = LLM(str(tiny[0]), check_kernels=True)
    assert "it failed with RuntimeError: out of registers" in caplog.text
    assert "(reference ops)" in caplog.text
    assert reply(llm) == greedy(tiny[1], PROMPT, 8, eos_token_id=None)
    with pytest.raises(RuntimeError, match="out of registers"):
        LLM(str(tiny[0]), check_kernels=False)


@pytest.mark.parametrize("fault", [None, "replay", "capture"])
def test_graphs_are_dropped_if_they_are_wrong(tiny, monkeypatch, caplog, fault):
    vendor, replay = install(monkeypatch, "xpu"), Tape.replay

    def all_but_the_last(tape):
        tape.calls, calls = tape.calls[:-1], tape.calls
        replay(tape)
        tape.calls = calls

    def refuse(*arguments, **options):
        raise RuntimeError("operation not permitted when stream is capturing")

    if fault == "replay":
        monkeypatch.setattr(Tape, "replay", all_but_the_last)
    elif fault:
        monkeypatch.setattr(vendor.graph, "capture_begin", refuse)
    llm = LLM(str(tiny[0]), **SMALL)
    vendor.replays = 0
    assert reply(llm) == greedy(tiny[1], PROMPT, 8, eos_token_id=None)
    assert (vendor.replays == 0) == ("graphs (a prompt) failed" in caplog.text) == bool(fault)
    assert llm._engine.stats().kernels_replaced == bool(fault)


def test_a_draft_model_keeps_its_graphs_if_only_the_models_are_wrong(tiny, monkeypatch):
    install(monkeypatch, "xpu")
    # For the draft model's prompt and decoding step, and then the model's prompt.
    error, added = graphs._error, iter([0, 0, 1])
    monkeypatch.setattr(graphs, "_error", lambda *step: error(*step) + next(added))
    llm = LLM(str(tiny[0]), draft_model=str(tiny[0]), speculation="draft", **SMALL)
    assert llm._engine.stats().kernels_replaced == 1
    assert reply(llm) == greedy(tiny[1], PROMPT, 8, eos_token_id=None)


def test_a_rank_whose_graphs_are_wrong_does_not_go_on_alone(tiny, monkeypatch):
    install(monkeypatch, "xpu")
    monkeypatch.setattr(Tape, "replay", lambda tape: None)
    device = open_device(Settings(tensor_parallel=2, **SMALL))
    loaded = LoadedModel(device, open_checkpoint(str(tiny[0])))
    with pytest.raises(StartupError, match="add --graphs off"):
        make_runner(device, loaded.network, loaded.pool)


def test_a_kernel_that_only_another_rank_replaces_is_counted(tiny, tmp_path, monkeypatch):
    (tmp_path / "broken_follower.py").write_text(BROKEN_FOLLOWER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        leader, "start_module", lambda _, *rest: start_module("broken_follower", *rest)
    )
    llm = LLM(str(tiny[0]), tensor_parallel=2, kv_cache_tokens=64, **SMALL)
    assert not any(finding.fault for finding in llm._engine.findings)
    assert reply(llm) == greedy(tiny[1], PROMPT, 8, eos_token_id=None)
    assert llm._engine.stats().kernels_replaced == 1


def test_compiled_layers_are_dropped_if_they_are_wrong(tiny, monkeypatch):
    def negating(device, function):
        if device.graphs != "compile" or function.__name__ != "forward":
            return function
        return lambda *arguments: -function(*arguments).roll(1, 1)

    monkeypatch.setattr(Device, "compile", negating)
    llm = LLM(str(tiny[0]), shapes="static", graphs="compile", **SMALL)
    assert llm._engine.stats().kernels_replaced == 1
    assert reply(llm) == greedy(tiny[1], PROMPT, 8, eos_token_id=None)


def test_the_adapters_kernel_is_checked_where_there_is_room_for_adapters(tiny, monkeypatch):
    def findings():
        engine = make_engine(tiny[0], check_kernels=True, lora_dir=str(tiny[0]))
        return [finding for finding in engine.findings if finding.op == "add_low_rank"]

    assert max(finding.error for finding in findings()) < 1e-4
    monkeypatch.setattr(cpu.CpuOps, "add_low_rank", lambda ops, product, *rest: product)
    assert all(finding.fault for finding in findings())


@pytest.mark.parametrize("family", RECIPES)
@pytest.mark.parametrize("shapes", ["dynamic", "static"])
def test_a_model_that_reads_images_is_checked_too(tmp_path, family, shapes):
    save_tiny_vision(tmp_path, family)
    findings = LLM(str(tmp_path), shapes=shapes, warmup_seconds=0, **SMALL)._engine.findings
    assert not any(finding.fault for finding in findings)
    assert findings or shapes == "static"  # whose ops on a CPU are plain torch
