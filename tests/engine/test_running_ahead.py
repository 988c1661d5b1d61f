"""Requests whose scores follow their tokens, on a device that samples and is never left waiting."""

import random
from itertools import count

import pytest

from nereid import LLM
from nereid.devices.streamed import Streamed
from nereid.engine.scheduler import Scheduler
from nereid.engine.search.grammar import Constraint
from standins.streamed import install
from support.models import random_ids, save_tiny
from support.traffic import assert_alike, read_trace, wait_for_masks

SMALL = {"max_batch_size": 16, "max_prefill_tokens": 64, "max_buckets": 8}
SAMPLED = {"temperature": 0.9, "top_k": 20, "top_p": 0.8}
PENALIZED = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7}
LETTERS = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "([a-m][0-9]){9,14}"}
KINDS = [
    {},
    PENALIZED,
    PENALIZED | SAMPLED,
    {"temperature": 1, "top_p": 0.7, "typical_p": 0.9, "min_tokens": 9},
    {"embedding_bias_words": ["ab", "abc"], "embedding_bias_weights": [6, 3], "bad_words": ["bca"]},
    LETTERS,
    LETTERS | PENALIZED | SAMPLED,
    LETTERS | SAMPLED | {"ignore_eos": True, "min_tokens": 30},
]


def requests(kinds, prompt_length=9, **common):
    common = {"max_tokens": 32, "speculation": "off"} | common
    return [
        (random_ids(prompt_length + seed, seed), common | {"seed": seed} | kind)
        for seed, kind in enumerate(kinds)
    ]


@pytest.fixture
def on_a_device(tiny, monkeypatch, tmp_path):
    """Checks replies against the host's sampler, and gives the steps and the downloads' sizes."""

    def generate(asked):
        expected, trace = LLM(str(tiny[0])).generate_many(asked), tmp_path / "steps.jsonl"
        install(monkeypatch, "cuda")
        llm = LLM(str(tiny[0]), step_trace=str(trace), **SMALL)
        wait_for_masks(llm._engine)
        sizes, download = [], Streamed.download
        monkeypatch.setattr(
            Streamed, "download", lambda device, x: sizes.append(x.numel()) or download(device, x)
        )
        assert_alike(llm.generate_many(asked), expected)
        return read_trace(trace), sizes

    return generate


def test_no_request_stops_the_batch_running_ahead_and_only_tokens_come_back(on_a_device):
    steps, sizes = on_a_device(requests([{"ignore_eos": True, "max_tokens": 150}, *KINDS]))
    assert [step["ahead"] for step in steps] == [False] + [True] * 149
    assert max(sizes) <= 16


def test_drafts_are_penalized_on_the_device(on_a_device, tiny):
    asked = requests(
        [kind for kind in KINDS if not kind.keys() & LETTERS.keys()], speculation="ngram"
    )
    for (_, options), reply in zip(asked, LLM(str(tiny[0])).generate_many(asked), strict=True):
        options["draft_input_ids"] = [*reply.token_ids[:20], 9, 9]
    steps, sizes = on_a_device(asked)
    assert len(steps) < 20
    assert max(sizes) <= 16


@pytest.mark.parametrize(("batch", "drafts"), [(4, True), (5, False)])
def test_auto_drafts_for_grammars_only_in_a_small_batch(tiny, batch, drafts):
    llm = LLM(str(tiny[0]), shapes="static", **SMALL)
    wait_for_masks(llm._engine)
    llm._engine._speculator.auto.cost.of = lambda rows: 1.0
    same = {"logit_bias_ids": [llm._engine.tokenizer.encode("a")[-1]], "logit_bias_weights": [99]}
    guided = LETTERS | same | {"guided_decoding_guide": "a{99}", "speculation": "auto"}
    # The others are there from before the guided request begins until after it ends.
    others = [{"max_tokens": 200, "ignore_eos": True}] * (batch - 1)
    reply = llm.generate_many(requests([*others, guided]))[-1]
    assert bool(reply.details.num_drafted_tokens) == drafts


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("qwen3_5_text", {}), ("lfm2", {"recurrent_states": 5})],
    ids=["attention", "recurrent", "few states"],
)
def test_a_step_is_taken_back_from_a_sequence_whose_mask_is_late(
    tmp_path, monkeypatch, family, settings
):
    save_tiny(tmp_path, family)
    asked = requests(KINDS * 2, prompt_length=20, return_log_probs=True)
    expected = LLM(str(tmp_path)).generate_many(asked)
    llm = LLM(str(tmp_path), shapes="static", kv_cache_tokens=384, **SMALL | settings)
    wait_for_masks(llm._engine)
    delays, is_ready, take_back = random.Random(0), Constraint.is_ready, Scheduler.take_back
    taken_back = []

    def is_ready_later(constraint):
        asks = vars(constraint).setdefault("asks", count(delays.choice([-2, -1, 0, 0])))
        return next(asks) >= 0 and is_ready(constraint)

    monkeypatch.setattr(Constraint, "is_ready", is_ready_later)
    monkeypatch.setattr(Scheduler, "take_back", lambda *own: taken_back.append(take_back(*own)))
    assert_alike(llm.generate_many(asked), expected)
    stats, states = llm._engine.stats(), llm._engine._scheduler.states
    assert len(taken_back) > 5
    assert stats.preemptions_total > 0 or settings
    assert stats.kv_pages_used == 0
    if states:
        states.begin_step()  # which lets go of what the last step read
        assert states.pool.available == states.pool.page_count
