"""The engine through its Python API, on tiny checkpoints."""

import pytest
import torch

from nereid import LLM, InvalidRequest, NereidError, Overloaded
from nereid.options import Options
from support.logits import make_engine
from support.models import greedy, random_ids, save_tiny

PROMPT = random_ids(20)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(str(tiny[0]), kv_cache_tokens=2048)


@pytest.fixture(scope="module")
def plain(tiny):
    """The greedy reply to PROMPT."""
    return greedy(tiny[1], PROMPT, 30)


def configured(folder, **generation):
    save_tiny(folder, generation=generation)
    return LLM(str(folder), kv_cache_tokens=512)


def test_settings_differ_within_one_batch_and_match_transformers(llm, tiny, plain):
    ours = [
        {},
        {"repetition_penalty": 1.8},
        {"end_id": plain[4]},
        {"end_id": plain[4], "min_tokens": 9},
    ]
    theirs = [{}, {"repetition_penalty": 1.8}, {"eos_token_id": plain[4]}]
    theirs.append({"eos_token_id": plain[4], "min_new_tokens": 9})
    expected = [greedy(tiny[1], PROMPT, 30, **options) for options in theirs]
    assert len(set(map(tuple, expected))) == 4
    replies = llm.generate_many([(PROMPT, options) for options in ours], max_tokens=30)
    assert [reply.token_ids for reply in replies] == expected


def test_log_probabilities_are_the_models_own(llm, tiny):
    reply = llm.generate(
        PROMPT, max_tokens=10, temperature=2, presence_penalty=1, seed=1, return_log_probs=True
    )
    logits = tiny[1](torch.tensor([PROMPT + reply.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(reply.token_ids)), reply.token_ids]
    assert reply.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_seed_repeats_and_no_seed_does_not(llm):
    seeds = [1, 1, 2, None, None]
    replies = llm.generate_many(
        [(PROMPT, {"seed": seed}) for seed in seeds], temperature=2, max_tokens=20, ignore_eos=True
    )
    assert replies[0].token_ids == replies[1].token_ids
    assert len({tuple(reply.token_ids) for reply in replies}) == 4


def test_every_eos_id_stops_and_ignore_eos_lifts_them_all(tmp_path, tiny, plain):
    other = random_ids(9, seed=5)
    second = greedy(tiny[1], other, 3)
    llm = configured(tmp_path, eos_token_id=[plain[2], second[1]])
    replies = llm.generate_many([PROMPT, other], max_tokens=30)
    assert [(r.token_ids, r.finish_reason) for r in replies] == [
        (plain[:3], "eos"),
        (second[:2], "eos"),
    ]
    assert replies[0].text == llm.generate(PROMPT, max_tokens=2).text
    assert llm.generate(PROMPT, max_tokens=30, ignore_eos=True).token_ids == plain


def test_unset_values_come_from_the_generation_config(tmp_path, llm, plain):
    values = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}
    sampling = configured(tmp_path, do_sample=True, max_new_tokens=12, **values)
    expected = llm.generate(PROMPT, seed=3, max_tokens=12, **values).token_ids
    assert sampling.generate(PROMPT, seed=3).token_ids == expected != plain[:12]
    assert sampling.generate(PROMPT, temperature=0, repetition_penalty=1).token_ids == plain[:12]


def test_a_greedy_model_samples_only_when_asked(llm, plain):
    assert llm.generate(PROMPT, max_tokens=30, seed=1, top_p=1, top_k=0).token_ids == plain
    assert llm.generate(PROMPT, max_tokens=30, seed=1, top_k=50).token_ids != plain
    assert llm.generate(PROMPT, max_tokens=30, seed=1, do_sample=True).token_ids != plain


def test_the_likeliest_tokens_at_each_place_of_the_prompt(llm, tiny):
    reply = llm.generate(PROMPT, max_tokens=1, return_prompt_log_probs=True, num_top_log_probs=3)
    values, ids = tiny[1](torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1).topk(3)
    assert [list(place) for place in reply.prompt_top_log_probs] == [[], *ids.tolist()]
    found = [value for place in reply.prompt_top_log_probs for value in place.values()]
    assert found == pytest.approx(values.flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "prompt", ["é" * 600_000, [{"role": "user", "content": "a" * 300}] * 4000], ids=len
)
def test_a_prompts_bytes_are_limited_even_if_it_is_to_be_truncated(llm, prompt):
    with pytest.raises(InvalidRequest, match="bytes is over the limit of 1048576"):
        llm.generate(prompt, truncate=5)


@pytest.mark.parametrize(("pool", "limit", "what"), [(2048, 256, "context"), (64, 64, "KV pool")])
def test_lengths_around_a_limit(tiny, pool, limit, what):
    llm = LLM(str(tiny[0]), kv_cache_tokens=pool)
    for length in (limit, limit + 1):
        with pytest.raises(InvalidRequest, match=f"has {length} tokens.* {what} holds {limit}"):
            llm.generate(random_ids(length))
    replies = llm.generate_many(
        [random_ids(limit - 1), random_ids(9)], max_tokens=999, ignore_eos=True
    )
    assert [(len(r.token_ids), r.finish_reason) for r in replies] == [
        (1, "length"),
        (limit - 9, "length"),
    ]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([1, 323], {}, "input_ids: 323 is not in 0 to 322"),
        ([-1], {}, "input_ids: -1"),
        ([{"role": "user"}], {}, r"messages\[0\].*content"),
        (PROMPT, {"temperature": float("nan")}, "temperature"),
        (PROMPT, {"repetition_penalty": 0}, "repetition_penalty: .*>= 0.01"),
        (PROMPT, {"max_tokens": 3, "min_tokens": 4}, "min_tokens: 4 is over max_tokens, 3"),
        (PROMPT, {"end_id": 323}, "end_id"),
        (PROMPT, {"stop_words": ["x"] * 33}, "stop_words: .*32"),
        (PROMPT, {"temprature": 1}, "temprature"),
    ],
)
def test_a_bad_request_is_refused_by_name(llm, prompt, options, message):
    with pytest.raises(InvalidRequest, match=message):
        llm.generate(prompt, **options)


def test_streams_interleave_and_leaving_one_frees_its_pages(llm, plain):
    first, second = (llm.stream(PROMPT, max_tokens=30) for _ in range(2))
    head = next(first)
    assert [token for part in second for token in part.token_ids] == plain
    whole = head.text + "".join(part.text for part in first)
    assert whole == llm.generate(PROMPT, max_tokens=30).text
    for _ in llm.stream(PROMPT, ignore_eos=True):
        assert llm._engine.stats().kv_pages_used
        break
    assert llm._engine.stats().kv_pages_used == 0


def test_the_queue_is_bounded_but_a_batch_larger_than_it_is_served(tiny, plain):
    engine = make_engine(tiny[0], max_batch_size=2, max_queue=1)
    for request_id in "abc":
        engine.submit(request_id, PROMPT, Options())
    with pytest.raises(Overloaded, match="3 requests"):
        engine.submit("d", PROMPT, Options())
    llm = LLM(str(tiny[0]), max_batch_size=2, max_queue=1)
    assert [r.token_ids for r in llm.generate_many([PROMPT] * 9, max_tokens=5)] == [plain[:5]] * 9


def test_an_interrupted_step_leaves_no_false_cache(tiny, plain, monkeypatch):
    llm = LLM(str(tiny[0]), kv_cache_tokens=256)

    def interrupt(segments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(llm._engine.runner, "submit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPT)
    assert llm.generate(PROMPT, max_tokens=30).token_ids == plain


def test_logits_that_are_not_finite_fail_only_their_own_request(tmp_path, plain):
    model = save_tiny(tmp_path)
    model.get_input_embeddings().weight[0] = torch.nan
    model.save_pretrained(tmp_path)
    llm = LLM(str(tmp_path), kv_cache_tokens=256)
    healthy = llm.stream(PROMPT, max_tokens=30)
    ids = next(healthy).token_ids
    with pytest.raises(NereidError, match="not finite"):
        llm.generate([5, 0, 5], temperature=1)
    assert ids + [token for part in healthy for token in part.token_ids] == plain
