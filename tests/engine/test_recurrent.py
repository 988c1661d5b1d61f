"""Every feature of the engine on models with recurrent layers, or pages of two shapes."""

import functools

import numpy as np
import pytest
import torch

from nereid import LLM, StartupError
from support.drafts import record_drafts
from support.logits import all_logits, make_engine, spoil
from support.models import greedy, random_ids, save_tiny
from support.traffic import assert_alike, mixed_requests, read_trace

# One for each kind of recurrent layer: a delta net, Mamba2 and a short convolution.
HYBRIDS = ["qwen3_5_text", "nemotron_h", "lfm2"]
STATIC = {"shapes": "static", "max_batch_size": 16, "max_buckets": 8}
OPS = {"reference": {"kernels": "reference"}, "cpu": {}, "static": STATIC}
CRAMPED = {"kv_cache_tokens": 320, "max_prefill_tokens": 70}
TRAFFIC = mixed_requests(42, longest=150)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder, and transformers' model, for a family."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp("recurrent")
        return str(folder), save_tiny(folder, family)

    return save


@pytest.fixture(scope="module")
def replies_alone(saved):
    """To each request of TRAFFIC by itself, with nothing cached, chunked or drafted."""

    @functools.cache
    def replies(family, **settings):
        llm = LLM(saved(family)[0], kv_cache_tokens=2048, **settings)
        return [
            llm.generate(prompt, **options | {"speculation": "off", "cache_salt": str(index)})
            for index, (prompt, options) in enumerate(TRAFFIC)
        ]

    return replies


def serve_traffic(folder, expected, **settings):
    """Gives the engine's stats."""
    llm = LLM(folder, **CRAMPED | settings)
    engine = llm._engine
    spoil(engine.runner.cache)
    assert_alike(llm.generate_many(TRAFFIC), expected)
    guessed = [
        (prompt, options | {"draft_input_ids": reply.token_ids[:-2] + [9] * 9})
        for (prompt, options), reply in zip(TRAFFIC, expected, strict=True)
        if not options.keys() & {"beam_width", "num_return_sequences"}
    ]
    wanted = [reply for reply in expected if not reply.others and reply.beam_score is None]
    assert_alike(llm.generate_many(guessed), wanted)
    if states := engine._scheduler.states:
        states.begin_step()  # ends the last step's holds
        assert states.pool.available == states.pool.page_count
    assert engine.stats().kv_pages_used == 0
    return engine.stats()


def log_probs_of(model, ids):
    logits = model(torch.tensor([ids])).logits[0, :-1]
    return logits.log_softmax(1)[range(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("ops", ["cpu", "static"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_beams_samples_scores_and_embeddings_are_transformers(family, ops, saved):
    (folder, model), prompt = saved(family), random_ids(47)
    llm = LLM(folder, kv_cache_tokens=512, max_prefill_tokens=20, **OPS[ops])
    forking = {"num_return_sequences": 3, "max_tokens": 8, "ignore_eos": True}

    reply = llm.generate(prompt, beam_width=3, **forking)
    beams = model.generate(
        torch.tensor([prompt]),
        num_beams=3,
        num_return_sequences=3,
        max_new_tokens=8,
        eos_token_id=None,
        use_cache=False,
    )
    assert [each.token_ids for each in (reply, *reply.others)] == beams[:, 47:].tolist()

    reply = llm.generate(prompt, temperature=1.5, seed=0, return_log_probs=True, **forking)
    assert reply.cached_tokens == 32
    assert len({tuple(each.token_ids) for each in (reply, *reply.others)}) == 3
    for each in (reply, *reply.others):
        expected = log_probs_of(model, prompt + each.token_ids)[-8:]
        np.testing.assert_allclose(each.log_probs, expected, atol=1e-3)

    reply = llm.generate(prompt, max_tokens=1, return_prompt_log_probs=True)
    np.testing.assert_allclose(reply.prompt_log_probs[1:], log_probs_of(model, prompt), atol=1e-3)

    states = model.base_model(torch.tensor([prompt])).last_hidden_state[0]
    for pooling, expected in (("last", states[-1]), ("mean", states.mean(0))):
        np.testing.assert_allclose(llm.embed([prompt], pooling=pooling)[0], expected, atol=1e-3)


@pytest.mark.parametrize("family", HYBRIDS)
def test_static_steps_run_ahead_draft_and_preempt(family, saved, replies_alone, tmp_path):
    trace = tmp_path / "steps.jsonl"
    settings = STATIC | {"step_trace": str(trace)}
    stats = serve_traffic(saved(family)[0], replies_alone(family), **settings)
    assert min(stats.preemptions_total, stats.cached_tokens_total, stats.accepted_tokens_total) > 0
    assert stats.late_shapes_total == 0
    assert any(step["ahead"] for step in read_trace(trace))


def test_a_snapshot_from_a_step_that_ran_ahead_serves_the_next_turn(saved):
    (folder, model), prompt = saved("qwen3_5_text"), random_ids(9)
    llm = LLM(folder, kv_cache_tokens=512, speculation="off", **STATIC)
    history = prompt + llm.generate(prompt, max_tokens=45, ignore_eos=True).token_ids
    reply = llm.generate([*history, 7], max_tokens=5)
    assert (reply.cached_tokens, reply.token_ids) == (48, greedy(model, [*history, 7], 5))


@pytest.mark.parametrize(("count", "ops"), [(1, "cpu"), (2, "cpu"), (5, "cpu"), (2, "static")])
def test_very_few_states_cost_only_time(count, ops, saved, replies_alone):
    folder, expected = saved("qwen3_5_text")[0], replies_alone("qwen3_5_text")
    assert serve_traffic(folder, expected, recurrent_states=count, **OPS[ops]).preemptions_total


@pytest.mark.parametrize("ops", OPS)
def test_pages_of_two_shapes_follow_forks_and_tree_drafts(ops, saved, replies_alone):
    folder, model = saved("gemma4_text")
    expected = replies_alone("gemma4_text")
    assert expected[0].token_ids == greedy(model, TRAFFIC[0][0], TRAFFIC[0][1]["max_tokens"])
    stats = serve_traffic(folder, expected, **OPS[ops])
    assert min(stats.cached_tokens_total, stats.accepted_tokens_total) > 0


@pytest.mark.parametrize("ops", OPS)
@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text"])
def test_any_path_of_a_tree_can_be_kept(family, ops, saved, monkeypatch):
    (folder, model), prompt = saved(family), random_ids(29)
    llm, expected = LLM(folder, kv_cache_tokens=512, **OPS[ops]), greedy(model, prompt, 24)

    def propose(asks):
        """At each level the right token is the second child."""
        for ask in asks:
            parent = -1
            for token in expected[ask.branch.generated :][: min(4, ask.depth)]:
                ask.tree.add(parent, (token + 1) % 300)
                parent = ask.tree.add(parent, token)

    monkeypatch.setattr(llm._engine._speculator._drafters["ngram"], "propose", propose)
    options = {"speculation": "ngram", "draft_length": 8, "return_log_probs": True}
    reply = llm.generate(prompt, max_tokens=24, **options)
    assert reply.token_ids == expected
    assert reply.details.num_accepted_tokens >= 18
    wanted = log_probs_of(model, prompt + expected)[-24:]
    np.testing.assert_allclose(reply.log_probs, wanted, atol=1e-3)


def test_a_draft_has_at_most_15_nodes(saved):
    (folder, model), prompt = saved("lfm2"), random_ids(9)
    expected = greedy(model, prompt, 24)
    llm = LLM(folder, kv_cache_tokens=256)
    steps = [part.token_ids for part in llm.stream(prompt, max_tokens=24, draft_input_ids=expected)]
    assert steps == [expected[:1], expected[1:17], expected[17:]]


@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid"])
def test_a_static_step_takes_a_prompt_of_several_chunks(family, saved):
    (folder, model), sequences = saved(family), [random_ids(250), random_ids(64, 1), [5] * 65]
    runner = make_engine(folder, shapes="static", kv_cache_tokens=512, warmup_seconds=0).runner
    for ids, actual in zip(sequences, all_logits(runner, sequences, [150]), strict=True):
        np.testing.assert_allclose(actual, model(torch.tensor([ids])).logits[0], atol=3e-4)

    # The snapshot is from the middle of the step's third chunk.
    llm, ids = LLM(folder, shapes="static", kv_cache_tokens=512, warmup_seconds=0), sequences[0]
    llm.generate(ids[:170], max_tokens=1)
    reply = llm.generate(ids[:180], max_tokens=4, return_log_probs=True)
    assert reply.cached_tokens == 160
    expected = log_probs_of(model, ids[:180] + reply.token_ids)[-4:]
    np.testing.assert_allclose(reply.log_probs, expected, atol=1e-3)


@pytest.mark.parametrize("family", HYBRIDS)
def test_no_snapshot_survives_an_update(family, saved, tmp_path):
    (folder, old), prompt = saved(family), random_ids(60)
    llm, new = LLM(folder, kv_cache_tokens=512), save_tiny(tmp_path, family)
    for parameter in new.parameters():
        parameter.mul_(1 + 0.3 * torch.randn_like(parameter))
    llm.generate(prompt, max_tokens=8)
    for weights, model in ((new.state_dict(), new), (folder, old)):
        llm.update_weights(weights)
        # The second finds the first one's pages, and so would find an old snapshot.
        for cached in (0, 48):
            reply = llm.generate(prompt, max_tokens=8, return_log_probs=True)
            assert reply.cached_tokens == cached
            expected = log_probs_of(model, prompt + reply.token_ids)[59:]
            np.testing.assert_allclose(reply.log_probs, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("target", "ops"), [("qwen3_5_text", "cpu"), ("qwen3_5_text", "static"), ("llama", "cpu")]
)
def test_a_hybrid_drafts_its_own_greedy_tokens(target, ops, saved, replies_alone):
    folder, small = saved("qwen3_5_text")
    settings = CRAMPED | OPS[ops] | {"draft_model": folder, "speculation": "draft"}
    llm = LLM(saved(target)[0], **settings)
    assert_alike(llm.generate_many(TRAFFIC), replies_alone(target))

    seen = record_drafts(llm)
    llm.generate_many([random_ids(30), random_ids(3, 1)], max_tokens=12, ignore_eos=True)
    assert max(len(tree.tokens) for _, tree in seen) == 4
    for tokens, tree in seen:
        best = small(torch.tensor([tokens + tree.tokens])).logits[0].argmax(1)
        assert tree.tokens == best[len(tokens) - 1 : -1].tolist()


@pytest.mark.parametrize("family", HYBRIDS)
def test_int8_weights_and_kv_stay_close_and_keep_the_same_bits(family, saved, replies_alone):
    (folder, model), prompt = saved(family), random_ids(100)
    rounded = {"quantize": "int8", "kv_precision": "int8"}
    llm = LLM(folder, kv_cache_tokens=256, **rounded)
    reply = llm.generate(prompt, max_tokens=1, return_prompt_log_probs=True)
    errors = np.abs(reply.prompt_log_probs[1:] - log_probs_of(model, prompt).numpy())
    assert 1e-3 < errors.mean() < 0.2
    cramped = LLM(folder, **CRAMPED | rounded)
    assert_alike(cramped.generate_many(TRAFFIC), replies_alone(family, **rounded), tolerance=0)


def test_an_attention_window_is_refused_by_name(saved):
    with pytest.raises(StartupError, match=r"--attention-window .* recurrent layers"):
        LLM(saved("lfm2")[0], attention_window=64)


def test_too_many_states_are_refused_by_name(saved):
    with pytest.raises(StartupError, match=r"too little memory.*--recurrent-states"):
        LLM(saved("qwen3_5_text")[0], recurrent_states=2**30)
