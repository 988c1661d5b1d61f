"""Priority, deadlines and cache salts, in the engine and through `LLM`."""

import time

import numpy as np
import pytest

from nereid import LLM, DeadlineExceeded, Overloaded
from nereid.engine.outputs import gather
from nereid.options import EmbeddingOptions, Options
from support.models import greedy, random_ids
from support.traffic import assert_alike, mixed_requests

PROMPT = random_ids(70)
STATIC = {"shapes": "static", "max_prefill_tokens": 64, "max_buckets": 8}
REGEX = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "(ab|cd){9}"}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(str(tiny[0]), max_batch_size=2, max_queue=2, kv_cache_tokens=1024)


@pytest.fixture
def engine(llm):
    yield llm._engine
    drain(llm._engine)
    assert llm._engine.stats().kv_pages_used == 0


def submit(engine, name, **options):
    usual = {"max_tokens": 30, "ignore_eos": True, "speculation": "off"}
    engine.submit(name, random_ids(20, name), Options(**usual | options))


def drain(engine):
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return outputs


def endings(outputs):
    return [(output.request_id, output.error_code) for output in outputs if output.is_last]


def test_an_urgent_request_passes_a_full_batch_whose_replies_do_not_change(engine, tiny):
    for name in ("old", "new", "queued"):
        submit(engine, name)
    outputs = engine.step()
    submit(engine, "urgent", priority=-1, max_tokens=3)
    outputs += (step := engine.step())
    assert {output.request_id for output in step} == {"urgent", "old"}
    outputs += drain(engine)
    assert [name for name, _ in endings(outputs)] == ["urgent", "old", "new", "queued"]
    made = [token for output in outputs if output.request_id == "new" for token in output.ids]
    assert made == greedy(tiny[1], random_ids(20, "new"), 30, eos_token_id=None)


def test_a_full_queue_gives_the_last_place_to_a_more_urgent_request(engine):
    for name, priority in [("a", 9), ("b", 9)]:
        submit(engine, name, priority=priority)
    engine.step()
    submit(engine, "c", priority=5)
    submit(engine, "d", priority=5)
    with pytest.raises(Overloaded, match="4 requests"):
        submit(engine, "equal", priority=5)
    engine.embed("e", PROMPT, EmbeddingOptions(priority=4))
    ended = endings(drain(engine))
    assert ended == [("d", "overloaded"), ("e", ""), ("c", ""), ("a", ""), ("b", "")]


@pytest.mark.parametrize("shapes", [{}, STATIC], ids=["dynamic", "static"])
@pytest.mark.parametrize("how", [{"temperature": 1}, {"beam_width": 2}], ids=["samples", "beams"])
def test_a_group_shares_the_batch_and_its_replies_do_not_change(tiny, shapes, how):
    engine = LLM(str(tiny[0]), max_batch_size=4, kv_cache_tokens=2048, **shapes)._engine
    options = Options(num_return_sequences=2, seed=1, max_tokens=60, ignore_eos=True, **how)

    def run(newcomers):
        for index in range(5):
            engine.submit(f"list {index}", random_ids(20, index), options, group="list")
        outputs = []
        while len(engine._scheduler.running) < 4:
            outputs += engine.step()
        for name in newcomers:
            engine.submit(name, [5, 6], Options(max_tokens=2), group=name)
        outputs, made = outputs + drain(engine), {}
        for output in outputs:
            if output.request_id not in newcomers:
                made.setdefault((output.request_id, output.index), []).extend(output.ids)
        return [name for name, _ in endings(outputs)], made

    (_, alone), (ended, shared) = run([]), run(["a", "b"])
    assert sorted(ended[:2]) == ["a", "b"]
    assert shared == alone
    assert 1 <= engine.stats().preemptions_total <= 2


def test_a_list_of_beam_searches_ends_though_others_never_stop_coming(tiny):
    engine = LLM(str(tiny[0]), max_batch_size=4, kv_cache_tokens=2048)._engine
    beams = Options(beam_width=2, max_tokens=20, ignore_eos=True)
    for index in range(3):
        engine.submit(f"list {index}", random_ids(20, index), beams, group="list")
    outputs = engine.step() + engine.step()
    for step in range(300):
        if len(engine._active) < 9:
            options = Options(max_tokens=3 + step % 5, ignore_eos=True)
            engine.submit(f"other {step}", [5, 6], options, group=f"other {step}")
        outputs += engine.step()
    ended = [name for name, _ in endings(outputs)]
    assert ended[0].startswith("other")
    assert [name for name in ended if name.startswith("list")] == ["list 0", "list 1", "list 2"]


def test_a_search_that_lost_a_beam_takes_a_place_from_a_list(tiny):
    engine = LLM(str(tiny[0]), max_batch_size=8, kv_cache_tokens=4096)._engine
    long = {"max_tokens": 60, "ignore_eos": True, "speculation": "off"}
    arrivals = [
        *((f"list {index}", Options(**long)) for index in range(6)),
        ("beams", Options(beam_width=2, max_tokens=20, ignore_eos=True)),
        ("urgent", Options(priority=-1, **long)),
        ("small", Options(max_tokens=2)),
    ]
    outputs = []
    for name, options in arrivals:
        engine.submit(name, random_ids(5, name), options, group=name.split()[0])
        outputs += engine.step() + engine.step()
    assert [name for name, _ in endings(outputs + drain(engine))[:2]] == ["small", "beams"]


def test_a_batch_larger_than_the_queue_runs_by_priority(llm):
    cases = [(PROMPT, {"priority": -index}) for index in range(12)]
    replies = llm.generate_many(cases, max_tokens=20, ignore_eos=True, speculation="off")
    waits = [reply.details.queue_ms for reply in replies]
    assert max(waits[8:]) < min(waits[:4])


@pytest.mark.parametrize("shapes", [{}, STATIC], ids=["dynamic", "static"])
def test_no_reply_is_changed_by_ever_more_urgent_arrivals(tiny, shapes):
    requests = mixed_requests(42, longest=100)
    expected = LLM(str(tiny[0])).generate_many(requests)
    llm = LLM(str(tiny[0]), max_batch_size=4, kv_cache_tokens=400, **shapes)
    engine, steps = llm._engine, []
    jobs = [llm._check(p, own | {"priority": -n}) for n, (p, own) in enumerate(requests)]
    replies = {}
    for index, job in enumerate(jobs):
        job.start(str(index))
        steps += engine.step()
    for output in steps + drain(engine):
        gather(replies.setdefault(int(output.request_id), {}), output)
    assert_alike([llm._whole(replies[index]) for index in range(len(jobs))], expected)
    assert engine.stats().preemptions_total > 10


def test_a_deadline_ends_a_request_that_runs_and_one_that_waits(engine):
    submit(engine, "running", deadline_ms=500)
    submit(engine, "in time", deadline_ms=10**6)
    submit(engine, "waiting", deadline_ms=500, **REGEX)
    assert endings(engine.step()) == []
    pages = engine.stats().kv_pages_used
    time.sleep(0.5)
    assert endings(engine.step()) == [(n, "deadline_exceeded") for n in ("running", "waiting")]
    assert engine.stats().kv_pages_used == pages / 2
    assert endings(drain(engine)) == [("in time", "")]


def test_the_deadline_of_an_ended_request_leaves_no_trace(engine):
    submit(engine, "keeper", deadline_ms=10**6, max_tokens=200)
    for _ in range(50):
        submit(engine, "reused", deadline_ms=1)
        engine.cancel("reused")
    assert len(engine._deadlines._heap) <= 2
    submit(engine, "reused")
    time.sleep(0.01)
    assert endings(drain(engine)) == [("reused", ""), ("keeper", "")]


def test_a_stream_raises_at_its_deadline(llm):
    stream = llm.stream(PROMPT, deadline_ms=500, ignore_eos=True)
    next(stream)
    time.sleep(0.5)
    with pytest.raises(DeadlineExceeded, match="within 500 ms"):
        list(stream)
    assert not llm._engine.busy


def test_a_prefix_is_shared_only_within_a_salt(llm):
    prompt, salts = random_ids(70, "salted"), ["a", "a", "b", "", "b", "a "]
    replies = [llm.generate(prompt, max_tokens=40, cache_salt=salt) for salt in salts]
    assert [reply.cached_tokens for reply in replies] == [0, 64, 0, 0, 64, 0]
    assert len({tuple(reply.token_ids) for reply in replies}) == 1


def test_the_pages_of_forks_keep_their_salt(llm):
    reply = llm.generate([5, 6], max_tokens=40, ignore_eos=True, beam_width=2, cache_salt="beams")
    again = [5, 6, *reply.token_ids]
    assert llm.generate(again, max_tokens=1).cached_tokens == 0
    assert llm.generate(again, max_tokens=1, cache_salt="beams").cached_tokens == 32


def test_an_embedding_is_cached_under_its_salt(llm):
    prompt = random_ids(70, "embedded")
    vector = llm.embed([prompt], cache_salt="mine")
    assert llm.generate(prompt, max_tokens=1, cache_salt="mine").cached_tokens == 64
    before = llm._engine.stats().cached_tokens_total
    np.testing.assert_allclose(llm.embed([prompt]), vector, atol=1e-5)
    assert llm._engine.stats().cached_tokens_total == before


def test_the_draft_models_cache_is_salted_too(tiny):
    llm = LLM(str(tiny[0]), draft_model=str(tiny[0]), speculation="draft", kv_cache_tokens=1024)
    drafter, found = llm._engine._speculator._drafters["draft"], []
    for salt in "aba":
        llm.generate(PROMPT, max_tokens=4, ignore_eos=True, cache_salt=salt)
        found.append(drafter._scheduler.cached_tokens)
    assert found == [0, 0, 64]
