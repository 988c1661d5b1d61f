"""Static shapes on the CPU: the dynamic path's replies, from shapes that never change."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from nereid import LLM, InvalidRequest, NereidError
from nereid.devices.base import Device
from nereid.devices.cpu import Cpu
from nereid.engine.memory import PoolSize
from nereid.engine.runners.batches import make_batch, pages_read
from nereid.engine.runners.buckets import GridBuckets, PackedBuckets, StepCapacity
from nereid.engine.runners.factory import make_runner
from nereid.engine.search.draws import Draw, Edits
from nereid.engine.sequence import Segment
from nereid.model.checkpoint import open_checkpoint
from nereid.ops.cutoffs import Cutoffs
from nereid.ops.reference import ReferenceOps
from nereid.ops.static import StaticOps
from nereid.options import Options
from nereid.settings import Settings
from support.logits import load_decoder, make_engine, spoil
from support.models import greedy, random_ids, save_tiny
from support.sampling import random_edits
from support.traffic import assert_alike, mixed_requests, read_trace, wait_for_masks

SMALL = {"shapes": "static", "max_batch_size": 16, "max_prefill_tokens": 64, "max_buckets": 8}
USUAL = {"max_tokens": 12, "ignore_eos": True, "speculation": "off"}
EVERY_CUTOFF = Cutoffs(0.5, 9, 0.9, 0.1, 0.9, 0.01, 0.01)


def static_runner(folder, device="cpu", ops=StaticOps, **changes):
    checkpoint, host = open_checkpoint(str(folder)), Cpu(Settings(**SMALL | changes))
    placed = ops(torch.device(device), torch.float32)
    decoder = load_decoder(checkpoint.spec, checkpoint.weights, placed)
    return make_runner(host, decoder, PoolSize(40)), host


def a_mixed_step():
    return [
        Segment([3, 9], 20, [7], 1),
        Segment([*range(10, 20)], 90, random_ids(60), 60),
        Segment([4, 5, 6], 30, random_ids(41), 41, [node // 2 - 1 for node in range(40)]),
    ]


@pytest.mark.long
def test_mixed_traffic_gives_the_dynamic_replies_and_nothing_is_compiled_again(tiny, monkeypatch):
    requests = mixed_requests(200)
    expected = LLM(str(tiny[0])).generate_many(requests)
    monkeypatch.setattr(Device, "compile_backend", "eager")
    torch.compiler.reset()
    with torch._dynamo.error_on_graph_break(True):
        llm = LLM(str(tiny[0]), graphs="compile", kv_cache_tokens=640, **SMALL)
    device, cache = llm._engine._monitor.device, llm._engine.runner.cache
    compiled = device.graph_count
    spoil(cache)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_alike(llm.generate_many(requests), expected)
    stats = llm._engine.stats()
    assert device.graph_count == compiled > len(llm._engine.runner.buckets.all)
    assert stats.late_shapes_total == stats.kv_pages_used == 0
    assert min(stats.preemptions_total, stats.cached_tokens_total, stats.drafted_tokens_total) > 0


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_a_step_runs_on_the_meta_device_where_no_value_can_be_read(family, tmp_path):
    save_tiny(tmp_path, family)
    runner, _ = static_runner(tmp_path, "meta")
    for shape in range(runner.shape_count):
        runner.warm(shape)
    step = a_mixed_step()
    step[2].pages += [7, 8]
    assert runner.submit(step)[0].is_meta
    runner.move(0, [(1, 2)])
    edits = random_edits(runner._decoder.head.outputs, 1)
    runner.draw([Draw(0, Cutoffs(1, 300, 0.9))])
    wait = runner.draw([Draw(0, EVERY_CUTOFF, 0.5, edits, True), Draw(5)])
    runner.submit([Segment([3, 9], 21, [~0], 1)])
    with pytest.raises(NotImplementedError, match="meta"):
        wait()


@pytest.mark.parametrize(("window", "scores"), [(None, 1 << 27), (19, 1 << 27), (None, 9000)])
@pytest.mark.parametrize("extras", [{}, {"softcap": 3.0, "slopes": torch.rand(4)}], ids=len)
def test_padded_attention_is_the_reference_ops(tiny, window, scores, extras, monkeypatch):
    monkeypatch.setattr("nereid.ops.static.SCORES_AT_ONCE", scores)
    runner, _ = static_runner(tiny[0])
    decoder = runner._decoder
    for layer in decoder.layers:
        mixer = layer.blocks[0].sublayer
        vars(mixer)["attention"] = replace(mixer.attention, window=window, **extras)
    plain = replace(decoder, ops=ReferenceOps(torch.device("cpu"), torch.float32))
    step = a_mixed_step()
    step[2].pages += [7, 8]
    spoil(cache := plain.make_cache(41))
    history = [Segment(s.pages, 0, random_ids(s.cached), 0) for s in step]
    spoil(runner.cache)
    for segments in (history, step, [replace(s, tokens=[5], output_rows=1) for s in step[:2]]):
        (expected,) = plain.forward(make_batch(segments, torch.device("cpu")), cache)
        assert_close(runner.submit(segments)[0][: len(expected)], expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(*(each.tables[0][:, :, :40].isnan() for each in (runner.cache, cache)))


def test_a_sequence_whose_values_are_not_finite_fails_alone(tiny):
    engine = make_engine(tiny[0], speculation="off", **SMALL)
    for name in "ab":
        engine.submit(name, random_ids(20, ord(name)), Options(max_tokens=9, ignore_eos=True))
    outputs = engine.step()
    engine.runner.cache.tables[0][:, :, engine._scheduler.running[0].pages[0]] = torch.nan
    while engine.busy:
        outputs += engine.step()
    assert [o.error for o in outputs if o.error] == ["the model's logits are not finite"]
    made = [token for output in outputs if output.request_id == "b" for token in output.ids]
    assert made == greedy(tiny[1], random_ids(20, ord("b")), 9)


def test_beams_that_grow_again_do_not_overfill_a_step(tiny):
    engine, sizes = make_engine(tiny[0], speculation="off", **SMALL), []
    submit = engine.runner.submit
    engine.runner.submit = lambda step: sizes.append(len(step)) or submit(step)
    narrow = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "é{4}[a-z]{9}"}
    for index in range(6):
        engine.submit(str(index), random_ids(5, index), Options(beam_width=8, **narrow))
    outputs = []
    while engine.busy:
        outputs += engine.step()
    assert max(sizes) == 16
    assert [output.error for output in outputs if output.is_last] == [""] * 6


def test_cancelling_a_drafted_request_that_was_launched_ahead_spares_the_others(tiny):
    engine, prompt = make_engine(tiny[0], speculation="off", **SMALL), random_ids(9)
    engine.submit("kept", prompt, Options(max_tokens=12, ignore_eos=True))
    outputs = engine.step() + engine.step()
    guess = {"draft_input_ids": tuple(random_ids(40)), "max_tokens": 50}
    engine.submit("cancelled", random_ids(5, 1), Options(**guess))
    outputs += engine.step()
    assert any(share.draft for share in engine._stepper._ahead.shares)
    engine.cancel("cancelled")
    while engine.busy:
        outputs += engine.step()
    assert [token for output in outputs for token in output.ids] == greedy(tiny[1], prompt, 12)


class TestRunningAhead:
    @pytest.fixture(scope="class")
    @staticmethod
    def traced(tiny, tmp_path_factory):
        trace = tmp_path_factory.mktemp("trace") / "steps.jsonl"
        llm = LLM(str(tiny[0]), step_trace=str(trace), **SMALL)
        wait_for_masks(llm._engine)

        def generate(prompt, **options):
            before = len(read_trace(trace))
            reply = llm.generate(prompt, **USUAL | options)
            return reply, read_trace(trace)[before:]

        return llm, generate

    @pytest.mark.parametrize(
        ("options", "is_ahead"),
        [
            ({}, True),
            ({"temperature": 1, "seed": 1, "top_p": 0.9, "num_top_log_probs": 2}, True),
            ({"min_tokens": 5, "logit_bias_ids": [3], "logit_bias_weights": [1]}, True),
            ({"repetition_penalty": 1.2, "frequency_penalty": 1, "bad_words": ["a b"]}, True),
            ({"speculation": "jacobi", "draft_length": 1}, False),
            ({"beam_width": 2}, False),
            ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "a{99}"}, True),
        ],
    )
    def test_it_happens_unless_the_host_needs_the_tokens(self, traced, options, is_ahead):
        _, steps = traced[1](random_ids(9), **options)
        assert [step["ahead"] for step in steps] == [False] + [is_ahead] * (len(steps) - 1)
        assert len(steps) == 12 or not is_ahead

    def test_auto_stops_for_a_promising_draft(self, traced, tiny):
        bias = {"logit_bias_ids": [7], "logit_bias_weights": [99], "max_tokens": 60}
        reply, steps = traced[1](random_ids(9), speculation="auto", **bias)
        assert reply.token_ids == [7] * 60
        assert {step["phase"] for step in steps} == {"prefill", "decode", "verify"}
        assert len(steps) < 30

    def test_a_large_batch_does_not_stop_for_one_sequences_drafts(self, tiny, tmp_path):
        engine = make_engine(tiny[0], step_trace=str(tmp_path / "t"), **SMALL)
        repeats = {"logit_bias_ids": (7,), "logit_bias_weights": (99,)}
        engine.submit("repeats", [7, 7, 7], Options(max_tokens=6, **repeats))
        for token in range(10, 25):
            engine.submit(str(token), [token], Options(max_tokens=6, repetition_penalty=2))
        while engine.busy:
            engine.step()
        assert [step["ahead"] for step in read_trace(tmp_path / "t")] == [False] + [True] * 5

    def test_a_stop_discards_the_step_ahead_and_the_reply_is_cached(self, traced, tiny):
        llm, generate = traced
        prompt = random_ids(25, seed=4)
        expected = greedy(tiny[1], prompt, 12)
        stopped, _ = generate(prompt, stop_token_ids=[expected[9]])
        assert stopped.token_ids == expected[: expected.index(expected[9]) + 1]
        assert len(stopped.token_ids) > 7
        later, _ = generate(prompt + expected[:8], max_tokens=4)
        assert (later.token_ids, later.cached_tokens) == (expected[8:], 32)
        assert llm._engine.stats().kv_pages_used == 0

    def test_an_interrupted_step_loses_nothing(self, traced, tiny, monkeypatch):
        llm = traced[0]
        stream = llm.stream(random_ids(9), max_tokens=12, speculation="off")
        made = next(stream).token_ids + next(stream).token_ids
        with monkeypatch.context() as patch:
            patch.setattr(llm._engine.runner, "draw", lambda draws: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                llm.generate([5], max_tokens=1)
        made += [token for part in stream for token in part.token_ids]
        assert made == greedy(tiny[1], random_ids(9), 12)

    def test_a_request_with_no_token_left_is_told_so(self, traced):
        options = {"min_tokens": 3, "bad_words": ["a"]}
        edits = Edits([np.array([(token, -np.inf) for token in range(323)], np.float32)])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("nereid.engine.search.penalties.Penalties.edits", lambda *_: edits)
            with pytest.raises(InvalidRequest, match="no token is left"):
                traced[1]([5], **options)


def test_a_shape_that_the_warm_up_missed_is_counted_and_named_once(tiny, caplog):
    llm = LLM(str(tiny[0]), warmup_seconds=0, **SMALL)
    assert "ran out after 0 of" in caplog.text
    caplog.clear()
    for seed in (1, 2):
        with caplog.at_level(logging.WARNING):
            reply = llm.generate(random_ids(9, seed), max_tokens=4)
        assert reply.token_ids == greedy(tiny[1], random_ids(9, seed), 4)
        assert llm._engine.stats().late_shapes_total == len(caplog.records) == 3
    assert "missed: a step of Bucket(sequences=1, queries=1" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shapes": "static", "kernels": "portable"}, "portable kernels cannot run"),
        ({"graphs": "replay"}, "--graphs replay: cpu has off, compile"),
        ({"graphs": "compile", "shapes": "dynamic"}, "needs --shapes static"),
        ({"context_length": 257}, "--context-length 257 is over the model's, 256"),
        ({"step_trace": "/no/such/folder/steps"}, "cannot write /no/such/folder/steps"),
        ({"replicas": 2}, "only a server"),
    ],
)
def test_settings_that_do_not_fit(tiny, changes, message):
    with pytest.raises(NereidError, match=message):
        LLM(str(tiny[0]), **changes)


@settings(max_examples=150)
@given(st.data())
def test_any_step_within_capacity_fits_buckets_that_are_warmed_and_keeps_its_order(data):
    def number(low, high):
        return data.draw(st.integers(low, high))

    chosen = Settings(
        max_batch_size=number(1, 300),
        max_prefill_tokens=number(1, 5000),
        max_buckets=number(30, 200),
        batch_bucket=number(0, 20) or None,
        prefill_batch_bucket=number(1, 5),
        prompt_bucket=number(2, 600),
    )
    capacity = StepCapacity.of(chosen, number(2, 140_000), number(1, 20_000))
    room, budget, step = 16 * capacity.context_pages, chosen.prefill_tokens, []
    for index in range(number(1, min(40, capacity.sequences))):
        count = min(room, 1 + (number(0, budget) if number(0, 2) == 0 else 0))
        budget -= count - 1
        cached = number(0, room - count)
        pages = list(range(index * 10_000, index * 10_000 + -(-(cached + count) // 16)))
        if step and cached >= 16 and number(0, 1):
            pages[0] = step[-1].pages[-1]
        step.append(Segment(pages, cached, [0] * count, 1))
    for buckets in (GridBuckets(chosen, capacity), PackedBuckets(chosen, capacity)):
        assert len(buckets.all) <= chosen.max_buckets
        passes = buckets.plan(step)
        turn = {at: index for index, run in enumerate(passes) for at in run.members}
        assert sorted(turn) == list(range(len(step)))
        for at in range(1, len(step)):
            assert step[at].pages[0] != step[at - 1].pages[-1] or turn[at] >= turn[at - 1]
        for run in passes:
            own, bucket = [step[at] for at in run.members], run.bucket
            assert bucket in buckets.all
            assert len(own) <= bucket.sequences
            assert max(len(segment.tokens) for segment in own) <= bucket.queries
            assert sum(len(segment.tokens) for segment in own) <= bucket.rows
            assert sum(map(pages_read, own)) <= bucket.pages
