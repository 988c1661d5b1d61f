"""Our calls to Intel's packages, against stand-ins. Nothing here shows how a card behaves."""

import importlib
import json
import os
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from nereid import LLM
from nereid.devices import open_device
from nereid.devices.gaudi import Gaudi
from nereid.engine.sequence import Segment
from nereid.errors import InvalidRequest, StartupError
from nereid.model.checkpoint import open_checkpoint
from nereid.model.shard import Shard
from nereid.settings import Settings
from support.logits import all_logits, load_decoder, make_engine
from support.loras import check_batch
from support.models import greedy, random_ids, save_tiny

STANDINS = Path(__file__).parents[1] / "standins/gaudi"
PACKAGES = ("habana_frameworks", "neural_compressor", "optimum")
COLD = {"kv_cache_tokens": 256, "context_length": 60, "max_batch_size": 4, "max_buckets": 1}
COLD |= {"device": "hpu", "max_prefill_tokens": 32, "prompt_bucket": 32, "speculation": "off"}
COLD |= {"warmup_seconds": 0}
PROMPTS = [random_ids(length, seed=length) for length in (40, 9, 1)]


@pytest.fixture
def install(monkeypatch):
    """Gives a function that sets variables, and then imports the stand-in's card."""
    monkeypatch.syspath_prepend(STANDINS)
    monkeypatch.setattr(Gaudi, "kind", "cpu")
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def install(**variables):
        os.environ.update({name: str(value) for name, value in variables.items()})
        return importlib.import_module("habana_frameworks.torch.card")

    yield install
    for name in [name for name in sys.modules if name.startswith(PACKAGES)]:
        del sys.modules[name]
    torch._dynamo.reset()


def opened(**settings):
    return open_device(Settings(**{"device": "hpu"} | settings))


def assert_replies_are_right(llm, model, prompts=PROMPTS, **options):
    replies = llm.generate_many(prompts, max_tokens=6, **options)
    assert [reply.token_ids for reply in replies] == [greedy(model, ids, 6) for ids in prompts]


def test_it_is_missing_without_the_vendors_package():
    with pytest.raises(StartupError, match=r"'hpu' is not available.*habana_frameworks"):
        opened()


def test_it_compiles_by_default_and_not_again_for_a_known_shape(install, tiny):
    card = install()
    llm = LLM(str(tiny[0]), **COLD)
    assert_replies_are_right(llm, tiny[1], PROMPTS[1:2])
    assert (compiled := len(card.recipes))
    assert_replies_are_right(llm, tiny[1], [random_ids(12)])
    assert len(card.recipes) == compiled


@pytest.mark.parametrize(
    ("write", "is_copied"),
    [
        (lambda pool, at, new: pool.index_copy_(0, at, new), False),
        (lambda pool, at, new: pool.view(8, 2).index_copy_(0, at, new[0, :1]), True),
        (lambda pool, at, new: pool.index_put_((at,), new), True),
    ],
    ids=["index_copy", "through a view", "indexed assignment"],
)
def test_the_stand_in_copies_what_the_bridge_would(install, write, is_copied):
    card, pool = install(), torch.zeros(4, 2, 2)
    torch.compile(write, backend="hpu_backend")(pool, torch.tensor([1]), torch.ones(1, 2, 2))
    assert card.copied == [pool.shape] * is_copied


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"kv_precision": "int8", "kernels": "reference", "shapes": "static"}),
        ("qwen3_5_text", {}),  # recurrent states
        ("gemma4_text", {}),  # page tables whose heads differ, and layers that share pages
    ],
)
def test_a_compiled_layer_writes_its_cache_without_copying_it(install, tmp_path, family, settings):
    card = install()
    save_tiny(tmp_path, family)
    runner = make_engine(tmp_path, **COLD | settings).runner
    for rows in (1, 8):  # decoding, and a prompt
        runner.submit(runner._dummy_segments(1, rows))
    tensors = tree_leaves(runner.cache.layers)
    assert card.copied == []
    assert set(card.written_in_place) == {tensor.shape for tensor in tensors}
    assert not any(tensor._is_view() for tensor in tensors)


@pytest.mark.parametrize(("family", "kv"), [("gemma4_text", "int8"), ("deepseek_v3", "auto")])
def test_beams_and_drafts_move_slots_in_a_pool_of_the_planned_size(install, tmp_path, family, kv):
    install()
    save_tiny(tmp_path, family)
    on_card, on_cpu = (
        LLM(str(tmp_path), graphs="off", shapes="static", kv_precision=kv, **COLD | {"device": on})
        for on in ("hpu", "cpu")
    )
    for options in ({"beam_width": 3}, {"speculation": "lookahead"}):
        actual, expected = (
            llm.generate(PROMPTS[1], max_tokens=9, **options) for llm in (on_card, on_cpu)
        )
        assert actual.token_ids == expected.token_ids

    def pool_bytes(llm):
        storages = [each.untyped_storage() for each in tree_leaves(llm._engine.runner.cache.layers)]
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    assert pool_bytes(on_card) == pool_bytes(on_cpu)


def test_lazy_mode_replays_hpu_graphs(install, tiny):
    card = install(PT_HPU_LAZY_MODE=1)
    llm = LLM(str(tiny[0]), **COLD)
    assert_replies_are_right(llm, tiny[1])
    assert card.calls["replay"]
    sampling = {"temperature": 0.8, "top_p": 0.9, "seed": 3, "max_tokens": 6}
    on_cpu = LLM(str(tiny[0]), **COLD | {"device": "cpu", "shapes": "static"})
    sampled, expected = (each.generate(PROMPTS[1], **sampling) for each in (llm, on_cpu))
    assert sampled.token_ids == expected.token_ids


@pytest.mark.parametrize("variables", [{"ENABLE_HPU_GRAPH": "false"}, {"LIMIT_HPU_GRAPH": "true"}])
def test_lazy_steps_that_no_graph_holds_are_cut_into_the_same_recipes(install, tiny, variables):
    card = install(PT_HPU_LAZY_MODE=1, **variables)
    runner = make_engine(tiny[0], **COLD).runner
    prompt, token = [Segment([0], 0, [5] * 12, 1)], [Segment([0], 12, [5], 1)]

    def recipes_after(*steps):
        for step in steps:
            runner.submit(step)
        runner.logits([0])
        return set(card.recipes)

    recipes_after(prompt, token)  # prepares the shapes
    with card.Watched():
        known = recipes_after(prompt) | recipes_after(token)
        assert recipes_after(prompt, prompt, token, prompt) == known
    assert bool(card.calls["replay"]) == ("LIMIT_HPU_GRAPH" in variables)


def test_steps_keep_to_int32_and_wait_for_their_downloads(install, tiny):
    card = install()
    llm = LLM(str(tiny[0]), **COLD | {"graphs": "off", "speculation": "lookahead"})
    with card.Watched():
        replies = llm.generate_many(PROMPTS, max_tokens=6)
        cuts = {"top_k": 9, "typical_p": 0.8, "repetition_penalty": 1.2, "speculation": "off"}
        llm.generate(PROMPTS[1], max_tokens=2, temperature=1.0, **cuts)
        guide = {"guided_decoding_guide_type": "json", "speculation": "off"}
        llm.generate(PROMPTS[1], max_tokens=2, temperature=1.0, top_p=0.9, **guide)
    assert [reply.token_ids for reply in replies] == [greedy(tiny[1], ids, 6) for ids in PROMPTS]


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("mistral", {"sliding_window": 17}),
        ("qwen3", {"head_dim": 16}),
        ("gemma4_text", {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_fused_kernels_give_transformers_logits(install, tmp_path, family, overrides):
    install()
    model = save_tiny(tmp_path, family, **overrides)
    runner = make_engine(tmp_path, graphs="off", **COLD).runner
    for ids, actual in zip(PROMPTS, all_logits(runner, PROMPTS, [7, 1, 12]), strict=True):
        np.testing.assert_allclose(actual, model(torch.tensor([ids])).logits[0], atol=2e-4)


def test_graphs_are_captured_in_pieces_around_hccl(install):
    card = install(PT_HPU_LAZY_MODE=1)
    device = opened(tensor_parallel=2)
    ops, source, target = device.ops(torch.float32), torch.zeros(2), torch.zeros(2)

    def on_host(x):
        dist.all_reduce(x)
        x.fill_(x.max().item())

    dist.init_process_group(device.collectives, store=dist.HashStore(), rank=0, world_size=1)
    try:
        replay = device.record(lambda: target.copy_(ops.on_host(on_host, source * 2) + 1), ops)
        device.upload(source, np.float32([3, 5]))
        replay()
    finally:
        dist.destroy_process_group()
    assert (target.tolist(), card.calls["replay"]) == ([11, 11], 2)


def test_a_rank_does_not_stay_on_the_card_of_the_process_that_started_it(install):
    install(HABANA_VISIBLE_MODULES="4,5,6,7")
    for index in range(2):
        Gaudi(Settings(tensor_parallel=2), index)
    assert os.environ["HLS_MODULE_ID"] == "5"


def test_tgi_variables_are_defaults_under_our_settings(install):
    meanings = {
        "BATCH_BUCKET_SIZE=16": ("batch_bucket", 16),
        "PREFILL_BATCH_BUCKET_SIZE=4": ("prefill_batch_bucket", 4),
        "PAD_SEQUENCE_TO_MULTIPLE_OF=256": ("prompt_bucket", 256),
        "MAX_TOTAL_TOKENS=2048": ("context_length", 2048),
        "ENABLE_HPU_GRAPH=False": ("graphs", "off"),
        "LIMIT_HPU_GRAPH=True": ("graph_prompts", False),
        "WARMUP_ENABLED=false": ("warmup_seconds", 0),
        "DBG_TRACE_FILENAME=steps": ("step_trace", "steps"),
        "PROF_WAITSTEP=2": ("profile_wait", 2),
        "PROF_WARMUPSTEP=3": ("profile_warmup", 3),
        "PROF_STEP=5": ("profile_steps", 5),
        "PROF_RANKS=0, 2": ("profile_ranks", "0,2"),
        "PROF_RECORD_SHAPES=1": ("profile_shapes", True),
        "PROF_PATH=traces": ("profile_dir", "traces"),
    }
    install(PT_HPU_LAZY_MODE=1, QUANT_CONFIG="", **dict(pair.split("=") for pair in meanings))
    assert opened().settings == Settings(device="hpu", **dict(meanings.values()))
    assert opened(batch_bucket=2).settings.batch_bucket == 2
    assert opened(device="cpu").settings == Settings(device="cpu")


def test_auto_finds_it_and_hpu_graph_variables_leave_compilation_on(install):
    install(ENABLE_HPU_GRAPH="false")
    device = opened(device="auto")
    assert (device.graphs, device.dtype(torch.float16)) == ("compile", torch.bfloat16)


@pytest.mark.parametrize(
    ("variables", "settings", "message"),
    [
        ({"BATCH_BUCKET_SIZE": 0}, {}, "BATCH_BUCKET_SIZE=0: .*>= 1"),
        ({"PROF_STEP": "ten"}, {}, "PROF_STEP=ten"),
        ({"WARMUP_ENABLED": "maybe"}, {}, "WARMUP_ENABLED=maybe: expected true or false"),
        ({"QUANT_CONFIG": "absent.json"}, {}, "QUANT_CONFIG=absent.json: .*No such file"),
        ({}, {"graphs": "replay"}, "needs PT_HPU_LAZY_MODE=1"),
        ({"PT_HPU_LAZY_MODE": 1}, {"graphs": "compile"}, "needs PT_HPU_LAZY_MODE=0"),
        ({}, {"shapes": "dynamic"}, "needs --shapes static"),
        ({}, {"device": "hpu:1"}, "cannot take Gaudi card 1: .*HABANA_VISIBLE_MODULES"),
    ],
)
def test_refusals(install, variables, settings, message):
    install(**variables)
    with pytest.raises(StartupError, match=message):
        opened(**settings)


def test_drafter_networks_bring_a_warning(install, caplog):
    install()
    opened(draft_model="small", speculation="draft")
    assert not caplog.text
    opened(draft_model="heads")
    assert "outside the buckets" in caplog.text


@pytest.mark.parametrize("has_optimum", [True, False])
def test_a_profile_and_a_step_trace(install, tiny, tmp_path, monkeypatch, has_optimum):
    card = install(PROF_STEP=2, PROF_PATH=tmp_path, DBG_TRACE_FILENAME=tmp_path / "steps")
    if not has_optimum:
        monkeypatch.setitem(sys.modules, "optimum", None)
    card.recipes.update(range(7))
    LLM(str(tiny[0]), graphs="off", **COLD).generate(PROMPTS[1], max_tokens=6)
    (profile,) = tmp_path.glob("replica0-rank0/*.json" if has_optimum else "replica0-rank0.*.json")
    assert "aten::linear" in profile.read_text()
    step = json.loads((tmp_path / "steps").read_text().splitlines()[0])
    assert (step["graphs"], step["memory_bytes"]) == (7, 1 << 20)


def quant_config(folder, mode, **more):
    values = {"mode": mode, "dump_stats_path": str(folder / "stats"), "hp_dtype": "fp32"}
    (folder / "fp8.json").write_text(json.dumps(values | more))
    return folder / "fp8.json"


def transformers_peaks(model, sequences):
    """The largest input of each of a layer's products."""
    names = {"qkv": "self_attn.q_proj", "attention_out": "self_attn.o_proj"}
    names |= {"mlp_in": "mlp.up_proj", "mlp_out": "mlp.down_proj"}
    seen = {f"layers.{i}.{ours}": [] for i in range(2) for ours in names}
    for name, peaks in seen.items():
        layer, _, ours = name.rpartition(".")
        model.model.get_submodule(f"{layer}.{names[ours]}").register_forward_pre_hook(
            lambda _, x, peaks=peaks: peaks.append(x[0].abs().max().item())
        )
    for ids in sequences:
        model(torch.tensor([ids]))
    return {name: max(peaks) for name, peaks in seen.items()}


@pytest.mark.parametrize("lazy", [0, 1])
def test_fp8_measures_only_real_tokens_and_then_converts(install, tmp_path, lazy):
    model, ids = save_tiny(tmp_path), PROMPTS[1]
    card = install(PT_HPU_LAZY_MODE=lazy, QUANT_CONFIG=quant_config(tmp_path, "MEASURE"))
    llm = LLM(str(tmp_path), **COLD)
    llm._engine.runner.dummy_step(1)  # as the warm-up does
    reply = llm.generate(ids, max_tokens=1)
    assert reply.token_ids == greedy(model, ids, 1)
    measured = json.loads((tmp_path / "stats_hooks_maxabs.json").read_text())
    assert measured == pytest.approx(transformers_peaks(model, [ids]), rel=1e-4)

    quant_config(tmp_path, "QUANTIZE")
    (actual,) = all_logits(make_engine(tmp_path, **COLD).runner, [ids], [9])
    exact = model(torch.tensor([ids])).logits[0].numpy()
    assert 0.01 < np.linalg.norm(actual - exact) / np.linalg.norm(exact) < 0.25
    assert card.calls["hpu_initialize"] == 2


@pytest.mark.parametrize("mode", ["compiled", "measuring for fp8"])
def test_adapters(install, tiny, adapters, tmp_path, mode):
    folder, models = adapters
    install(**{} if mode == "compiled" else {"QUANT_CONFIG": quant_config(tmp_path, "MEASURE")})
    llm = LLM(str(tiny[0]), lora={name: folder / name for name in models if name}, **COLD)
    check_batch(llm, models, lengths=[9])


def test_fp8_goes_with_no_other_rounding_and_no_update(install, tiny, tmp_path):
    install(QUANT_CONFIG=quant_config(tmp_path, "MEASURE"))
    with pytest.raises(StartupError, match="QUANT_CONFIG cannot go with --quantize"):
        LLM(str(tiny[0]), quantize="int8", **COLD)
    with pytest.raises(StartupError, match="--quantize fp8 is not for Gaudi"):
        LLM(str(tiny[0]), quantize="fp8", **COLD)
    with pytest.raises(InvalidRequest, match="cannot be replaced"):
        LLM(str(tiny[0]), **COLD).update_weights(tiny[0])


def test_fp8_keeps_ranks_apart_and_frees_what_it_converts(install, tiny, tmp_path):
    install(QUANT_CONFIG=quant_config(tmp_path, "MEASURE"))

    def load(device):
        checkpoint, ops = open_checkpoint(str(tiny[0])), device.ops(torch.float32)
        return load_decoder(checkpoint.spec, checkpoint.weights, ops, Shard(1, 2))

    device = opened()
    device.prepare(load(device))
    device.finish()
    assert (tmp_path / "stats_hooks_maxabs_1_2.json").exists()
    assert "WORLD_SIZE" not in os.environ

    quant_config(tmp_path, "QUANTIZE")
    decoder = load(device := opened())
    original = weakref.ref(decoder.layers[0].blocks[0].sublayer.qkv.data.untyped_storage())
    device.prepare(decoder)
    assert original() is None


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"mode": "AUTO"}, {}, "must be MEASURE or QUANTIZE"),
        ({"mode": "MEASURE", "hp_dtype": "int8"}, {}, "hp_dtype"),
        ({"mode": "MEASURE"}, {"graphs": "compile"}, "needs --graphs off"),
        ({"mode": "MEASURE"}, {"replicas": 2}, "needs --replicas 1"),
        ({"mode": "QUANTIZE"}, {"dtype": "bfloat16"}, "needs --dtype float32"),
        ({"mode": "QUANTIZE"}, {}, "QUANT_CONFIG=.*stats_hooks_maxabs"),
    ],
)
def test_fp8_refusals(install, tiny, tmp_path, config, settings, message):
    install(QUANT_CONFIG=quant_config(tmp_path, **config))
    with pytest.raises(StartupError, match=message):
        make_engine(tiny[0], **COLD | settings)
