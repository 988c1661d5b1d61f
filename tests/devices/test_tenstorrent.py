"""The Tenstorrent back end, against a stand-in that computes only from the blocks it is given."""

import gc
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from nereid import LLM, InvalidRequest, StartupError
from nereid.devices import open_device
from nereid.options import Options
from nereid.settings import Settings
from support.logits import make_engine
from support.models import random_ids, save_tiny

STANDINS = Path(__file__).parents[1] / "standins" / "tenstorrent"


@pytest.fixture(autouse=True)
def vendor(monkeypatch):
    """The generator's module, on a host with four cards that nothing has used yet."""
    monkeypatch.syspath_prepend(STANDINS)
    monkeypatch.setenv("TT_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setenv("HF_MODEL", "some/other-model")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, threads cost these tiny steps far more time
    yield import_module("models.tt_transformers.tt.generator")
    torch.set_num_threads(threads)
    for name in [name for name in sys.modules if name.split(".")[0] in ("ttnn", "models")]:
        del sys.modules[name]


class Batch:
    """Steps an engine by hand, and checks every token and its probability against transformers."""

    def __init__(self, tiny, **settings):
        self.engine, self._model = make_engine(tiny[0], device="tt", **settings), tiny[1]
        self.prompts, self.outputs = [], []

    def add(self, prompt, max_tokens=6):
        options = Options(max_tokens=max_tokens, ignore_eos=True, return_log_probs=True)
        self.engine.submit(str(len(self.prompts)), list(prompt), options)
        self.prompts.append((prompt, max_tokens))

    def step(self):
        self.outputs += self.engine.step()

    def reply(self, index, field="ids"):
        own = [output for output in self.outputs if output.request_id == str(index)]
        return [value for output in own for value in getattr(output, field)]

    def finish(self):
        while self.engine.busy:
            self.step()
        for index, (prompt, count) in enumerate(self.prompts):
            ids = self.reply(index)
            logits = self._model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
            best = logits.log_softmax(-1).max(-1)
            assert (len(ids), ids) == (count, best.indices.tolist())
            assert self.reply(index, "log_probs") == pytest.approx(best.values.tolist(), abs=2e-4)
        return self.engine.stats()


@pytest.mark.parametrize("reuses", [True, False])
def test_a_batch_with_shared_prefixes_matches_transformers(tiny, vendor, reuses):
    vendor.Generator.model_capabilities = {"supports_prefix_caching": reuses}
    batch, shared = Batch(tiny, max_batch_size=3), random_ids(64)
    # The second has one token of its own, on a page that the first fills in the same step.
    for index, extra in enumerate([0, 1, 40, 64, 7, 1, 100]):
        batch.add(shared + random_ids(extra, index + 1), 3 + index * 5 % 7)
    batch.add([9])
    assert batch.finish().cached_tokens_total == (6 * 64 if reuses else 0)


def test_a_prompt_can_share_the_page_that_decoding_fills_in_the_same_step(tiny):
    batch = Batch(tiny)
    batch.add(prompt := random_ids(63))
    batch.step()
    batch.add(prompt + batch.reply(0) + [5, 6])
    assert batch.finish().cached_tokens_total == 64


@pytest.mark.parametrize("reuses", [True, False])
def test_preemption_changes_no_reply(tiny, vendor, reuses):
    vendor.Generator.model_capabilities = {"supports_prefix_caching": reuses}
    batch = Batch(tiny, max_batch_size=4, kv_cache_tokens=4 * 64)
    for index, length in enumerate([50, 61, 58, 63, 120]):
        batch.add(random_ids(length, index), 20)
    assert batch.finish().preemptions_total >= 2


def test_sequences_are_prefilled_again_after_a_step_that_failed(tiny, vendor):
    batch = Batch(tiny)
    batch.add(random_ids(70))
    batch.step()
    failing = patch.object(vendor.Generator, "decode_forward", side_effect=TimeoutError)
    with failing, pytest.raises(TimeoutError):
        batch.step()
    batch.finish()


def test_a_paused_sequence_keeps_its_row_and_a_cancelled_one_frees_it(tiny):
    batch = Batch(tiny, max_batch_size=2)
    batch.add(random_ids(10))
    batch.engine.submit("cancelled", [4, 5], Options(ignore_eos=True))
    batch.step()
    paused = batch.engine._scheduler.running[0]
    paused.paused = True  # as while its grammar is slow
    batch.step()
    batch.engine.cancel("cancelled")
    batch.add(random_ids(20, 1))
    batch.step()
    batch.step()
    paused.paused = False
    batch.finish()


def test_a_grammar_and_a_seed_give_what_they_give_on_a_cpu(tiny):
    options = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[a-z]{9}"}
    prompts = [("the", options), ("sea", {"temperature": 1.0, "seed": 3, "max_tokens": 9})]
    on_cpu, on_tt = (
        [reply.token_ids for reply in llm.generate_many(prompts, speculation="off")]
        for llm in (LLM(str(tiny[0]), device=device) for device in ("cpu", "tt"))
    )
    assert on_tt == on_cpu


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mistral"])
def test_a_mesh_of_two_chips_and_the_older_decoding_call(tmp_path, vendor, family):
    vendor.Generator.decode_input_update_contract = 0
    batch = Batch((tmp_path, save_tiny(tmp_path, family)), tensor_parallel=2)
    batch.add(random_ids(62))
    batch.finish()
    assert [mesh.chips for mesh in import_module("ttnn").open_meshes] == [2]


def test_the_mesh_closes_with_its_engine(tiny):
    Batch(tiny)
    gc.collect()
    assert import_module("ttnn").open_meshes == []


@pytest.mark.parametrize(
    ("settings", "traced"),
    [({}, ["prefill", "decode"]), ({"graph_prompts": False}, ["decode"]), ({"graphs": "off"}, [])],
)
def test_everything_is_compiled_before_anything_is_traced(tiny, vendor, settings, traced):
    batch = Batch(tiny, **settings)
    batch.add([3, 4], 2)
    batch.finish()
    assert vendor.calls == [
        ("warm prefill", False),
        ("warm decode", False),
        *((f"warm {name}", True) for name in traced),
        *((name, name in traced) for name in ("prefill", "decode")),
    ]


@pytest.mark.parametrize(("asked", "kept"), [({}, 0), ({"trace_region_bytes": 1 << 27}, 1 << 27)])
def test_traces_take_the_memory_that_they_need_unless_a_region_is_set(tiny, asked, kept):
    batch = Batch(tiny, **asked)
    batch.add([3, 4], 2)
    batch.finish()
    assert [mesh.trace_bytes for mesh in import_module("ttnn").open_meshes] == [kept]


@pytest.mark.parametrize(
    ("device", "replica", "replicas", "cards"),
    [("tt", 0, 1, "4567"), ("tt", 0, 2, "45"), ("tt", 1, 2, "67"), ("tt:1", 1, 2, "6")],
)
def test_a_replica_claims_only_its_own_cards(device, replica, replicas, cards):
    settings = Settings(device=device, replicas=replicas, tensor_parallel=2)
    assert open_device(settings, replica, replicas, ranks=2).free_bytes()
    assert import_module("ttnn").claimed_cards() == list(cards)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft_model": "small"}, "--draft-model small: it does not apply"),
        ({"speculation": "ngram"}, "--speculation ngram"),
        ({"dtype": "float32"}, "--dtype"),
        ({"weights": "newer"}, "--weights newer: it does not apply"),
        ({"shapes": "dynamic"}, "--shapes"),
        ({"graphs": "compile"}, "tt has replay, off"),
        ({"tensor_parallel": 3}, "tt has 1, 2, 4, 8"),
        ({"tensor_parallel": 4}, "does not divide 2 KV heads"),
        ({"trace_region_bytes": 50_000_000}, "only 50000000B is allocated for trace region"),
        ({"kv_cache_tokens": 63}, "has 64 tokens"),
        ({"kv_cache_tokens": 1 << 30}, "too little memory"),
    ],
)
def test_settings_that_cannot_work_are_refused(tiny, settings, message):
    with pytest.raises(StartupError, match=message):
        Batch(tiny, **settings)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ({"family": "gpt2"}, {}, "cannot run gpt2"),
        ({"family": "mistral", "sliding_window": 32}, {}, "set --context-length 32"),
        ({"num_key_value_heads": 4}, {"device": "tt:3", "tensor_parallel": 4}, "have 2 chips"),
    ],
)
def test_models_that_cannot_run_are_refused(tmp_path, model, settings, message):
    save_tiny(tmp_path, **model)
    with pytest.raises(StartupError, match=message):
        make_engine(tmp_path, **{"device": "tt"} | settings)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("ttnn", "not available: No module named 'ttnn'"),
        ("models.tt_transformers.tt.model", "PYTHONPATH"),
    ],
)
def test_a_missing_package_is_named(tiny, monkeypatch, module, message):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(StartupError, match=message):
        Batch(tiny)


def test_requests_that_cannot_work_are_refused(tiny):
    llm = LLM(str(tiny[0]), device="tt")
    for name, value in {
        "beam_width": 2,
        "num_return_sequences": 2,
        "return_prompt_log_probs": True,
        "draft_input_ids": [4],
        "speculation": "ngram",
    }.items():
        with pytest.raises(InvalidRequest, match=name):
            llm.generate("a", **{name: value})
