"""Sliding windows that give their pages back, and the attention window that outruns the context."""

import pytest
import torch

from nereid import LLM, InvalidRequest, StartupError
from support.models import greedy, random_ids, save_tiny
from support.traffic import assert_alike, mixed_requests

# Four sliding layers and a full one make five tables.
MIXED = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
MIXED |= {"num_hidden_layers": 5}
STATIC = {"shapes": "static", "max_buckets": 8}


def pages_in_use(llm, prompt, **options):
    """The reply, and the most pages that it held while decoding."""
    ids, most = [], 0
    for part in llm.stream(prompt, ignore_eos=True, **options):
        most = max(most, llm._engine.stats().kv_pages_used) if ids else 0
        ids += part.token_ids
    return ids, most


def test_a_windowed_model_fills_its_context_from_a_pool_far_smaller(tmp_path):
    model = save_tiny(tmp_path, "mistral", sliding_window=20)
    llm = LLM(str(tmp_path), kv_cache_tokens=80, max_prefill_tokens=24, speculation="off")
    ids, most = pages_in_use(llm, random_ids(180), max_tokens=999)
    assert ids == greedy(model, random_ids(180), 76, eos_token_id=None)
    assert most <= 3


@pytest.mark.parametrize("how", [{}, STATIC], ids=["dynamic", "static"])
def test_mixed_windows_serve_every_kind_of_request_from_one_cramped_pool(tmp_path, how):
    model, requests = save_tiny(tmp_path, "qwen2", **MIXED), mixed_requests(42)
    roomy = LLM(str(tmp_path), speculation="off")
    expected = roomy.generate_many(requests)
    for (prompt, options), reply in list(zip(requests, expected, strict=True))[::14]:
        assert reply.token_ids == greedy(model, prompt, options["max_tokens"])
    assert sum(reply.cached_tokens for reply in expected) > 100
    assert pages_in_use(roomy, random_ids(200), max_tokens=40)[1] <= 15 + 4 * 3

    settings = {"kv_cache_tokens": 144, "max_prefill_tokens": 40, "draft_model": str(tmp_path)}
    llm = LLM(str(tmp_path), **settings | how)
    assert_alike(llm.generate_many(requests), expected)
    drafted = llm.generate(random_ids(50), max_tokens=40, speculation="draft", ignore_eos=True)
    assert drafted.token_ids == greedy(model, random_ids(50), 40, eos_token_id=None)
    assert drafted.details.num_accepted_tokens == drafted.details.num_drafted_tokens > 20
    stats = llm._engine.stats()
    assert stats.preemptions_total > 0 == stats.kv_pages_used


def continued_within(model, ids, count, size, sinks):
    """transformers on each step's kept tokens, with no cache."""
    kept, made = list(ids), []
    for _ in range(count):
        while len(kept) > size:
            del kept[sinks : sinks + (size - sinks) // 2]
        made.append(int(model(torch.tensor([kept])).logits[0, -1].argmax()))
        kept.append(made[-1])
    return made


@pytest.fixture(scope="module")
def windowed(tiny):
    return LLM(str(tiny[0]), attention_window=64, sink_tokens=6, kv_cache_tokens=512)


@pytest.mark.parametrize("length", [5, 64, 65, 700])
def test_a_reply_runs_past_the_context_in_constant_memory(windowed, tiny, length):
    count = 300 if length == 5 else 40
    ids, most = pages_in_use(windowed, random_ids(length), max_tokens=count, speculation="off")
    assert ids == continued_within(tiny[1], random_ids(length), count, 64, 6)
    assert most <= 4


def test_learned_positions_are_refused(tmp_path):
    save_tiny(tmp_path, "gpt2")
    with pytest.raises(StartupError, match="learned positions"):
        LLM(str(tmp_path), attention_window=64)


def test_an_adapted_architecture_runs_past_it_too(tmp_path):
    model = save_tiny(tmp_path, "olmo2", max_position_embeddings=64)
    llm = LLM(str(tmp_path), attention_window=64, sink_tokens=6, speculation="lookahead")
    reply = llm.generate(random_ids(50), max_tokens=50, ignore_eos=True)
    assert reply.token_ids == continued_within(model, random_ids(50), 50, 64, 6)


def test_every_kind_of_request_crosses_the_window_alike_however_it_is_run(windowed, tiny):
    requests = [(p, own | {"max_tokens": 70}) for p, own in mixed_requests(14, longest=60)]
    requests = [(prompt[:60], own) for prompt, own in requests]
    plain = windowed.generate_many([(p, own | {"speculation": "off"}) for p, own in requests])
    assert max(len(reply.token_ids) for reply in plain) == 70
    assert_alike(windowed.generate_many(requests), plain, tolerance=0)
    static = LLM(str(tiny[0]), attention_window=64, sink_tokens=6, kv_cache_tokens=128, **STATIC)
    assert_alike(static.generate_many(requests), plain)


def test_a_longer_transcript_finds_what_the_window_kept_in_the_cache(windowed):
    text = "the sea and the sky. " * 900
    first = windowed.generate(text, max_tokens=1)
    replies = [windowed.generate(text + "a" * count, max_tokens=1) for count in (1, 2)]
    assert first.cached_tokens == 0
    assert max(reply.cached_tokens for reply in replies) >= 32
    with pytest.raises(InvalidRequest, match="over the attention window, 64"):
        windowed.generate(text, return_prompt_log_probs=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention_window": 257}, "over the context, 256"),
        ({"sink_tokens": 33}, "half of the window, 32"),
        ({"kv_cache_tokens": 48}, "over the KV pool, 48"),
    ],
)
def test_a_window_that_cannot_work(tiny, settings, message):
    with pytest.raises(StartupError, match=message):
        LLM(str(tiny[0]), **{"attention_window": 64} | settings)
