"""Biases, several sequences, details and beams, against transformers."""

import pytest
import torch

from nereid import LLM, InvalidRequest
from support.models import greedy, random_ids, sentencepiece_style_tokenizer

PROMPT = random_ids(37)
TOKENIZER = sentencepiece_style_tokenizer()


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(str(tiny[0]), kv_cache_tokens=2048)


@pytest.fixture(scope="module")
def plain(tiny):
    return greedy(tiny[1], PROMPT, 30)


def ids_of(*pieces):
    return TOKENIZER.convert_tokens_to_ids(list(pieces))


def sequences(reply):
    return [each.token_ids for each in (reply, *reply.others)]


def test_bias_by_id_comes_before_the_repetition_penalty(llm, tiny, plain):
    bias = {plain[0]: -3.0, 40: 4.0, PROMPT[3]: 5.0}
    ours = {"logit_bias_ids": list(bias), "logit_bias_weights": list(bias.values())}
    shared = {"repetition_penalty": 1.5}
    expected = greedy(
        tiny[1], PROMPT, 30, sequence_bias=[[[k], v] for k, v in bias.items()], **shared
    )
    assert llm.generate(PROMPT, max_tokens=30, **ours, **shared).token_ids == expected != plain


def test_presence_and_frequency_count_the_reply_and_not_the_prompt(llm, tiny):
    ids = list(PROMPT)
    for _ in range(30):
        counts = torch.bincount(torch.tensor(ids[len(PROMPT) :], dtype=torch.long), minlength=323)
        logits = tiny[1](torch.tensor([ids])).logits[0, -1]
        ids.append(int((logits + 1.5 * (counts > 0) - 0.6 * counts).argmax()))
    options = {"presence_penalty": -1.5, "frequency_penalty": 0.6, "ignore_eos": True}
    assert PROMPT + llm.generate(PROMPT, max_tokens=30, **options).token_ids == ids


def test_a_biased_word_is_spelled_out_and_a_bad_one_is_never_completed(llm, tiny):
    word = ids_of("▁s", "e", "a")
    keen = {"embedding_bias_words": [" sea"], "embedding_bias_weights": [6], "max_tokens": 30}
    keen |= {"logit_bias_ids": word[1:], "logit_bias_weights": [2, 2]}
    bias = [[word[:end], 6.0] for end in (1, 2, 3)] + [[[token], 2.0] for token in word[1:]]
    reply = llm.generate(PROMPT, **keen)
    assert reply.token_ids == greedy(tiny[1], PROMPT, 30, sequence_bias=bias)
    assert " sea" in reply.text

    reply = llm.generate(PROMPT, bad_words=["sea"], **keen)
    bad = [word, ids_of("s", "e", "a")]
    assert reply.token_ids == greedy(tiny[1], PROMPT, 30, sequence_bias=bias, bad_words_ids=bad)
    assert " se" in reply.text
    assert "sea" not in reply.text


def test_a_stop_token_ends_the_reply_even_if_eos_is_ignored(llm, plain):
    reply = llm.generate(PROMPT, stop_token_ids=[plain[5]], ignore_eos=True)
    assert (reply.token_ids, reply.finish_reason) == (plain[: plain.index(plain[5]) + 1], "stop")
    assert reply.text == llm.generate(PROMPT, max_tokens=len(reply.token_ids) - 1).text


def test_several_sequences_share_the_prompt_and_each_is_right(tiny):
    llm = LLM(str(tiny[0]), kv_cache_tokens=1024)
    options = {"temperature": 1, "seed": 4, "max_tokens": 9, "ignore_eos": True}
    pages = [
        llm._engine.stats().kv_pages_used
        for _ in llm.stream(PROMPT, num_return_sequences=5, **options)
    ]
    assert (pages[0], max(pages)) == (3, 2 + 5)
    reply = llm.generate(PROMPT, num_return_sequences=5, return_log_probs=True, **options)
    assert len({tuple(ids) for ids in sequences(reply)}) == 5
    assert reply.token_ids == llm.generate(PROMPT, **options).token_ids
    for each in (reply, *reply.others):
        logits = tiny[1](torch.tensor([PROMPT + each.token_ids])).logits[0, len(PROMPT) - 1 : -1]
        expected = logits.log_softmax(-1)[range(9), each.token_ids]
        assert each.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
    cramped = LLM(str(tiny[0]), kv_cache_tokens=48, max_batch_size=2)
    assert sequences(cramped.generate(PROMPT, num_return_sequences=5, **options)) == sequences(
        reply
    )


def test_the_used_seed_repeats_a_reply(llm):
    reply = llm.generate(PROMPT, temperature=2, max_tokens=12)
    again = llm.generate(PROMPT, temperature=2, max_tokens=12, seed=reply.details.used_seed)
    assert again.token_ids == reply.token_ids
    assert 0 < reply.details.queue_ms < reply.details.first_token_ms <= reply.details.total_ms


def test_alternatives_and_prompt_log_probs_also_after_a_cache_hit(tiny):
    llm = LLM(str(tiny[0]), kv_cache_tokens=1024, max_prefill_tokens=60)
    prompt = random_ids(150, seed=8)
    llm.generate(prompt, max_tokens=1)
    options = {"return_prompt_log_probs": True, "num_top_log_probs": 3, "temperature": 0.5}
    reply = llm.generate(prompt, max_tokens=4, ignore_eos=True, **options)
    truth = tiny[1](torch.tensor([prompt + reply.token_ids])).logits[0].log_softmax(-1)
    expected = truth[range(149), prompt[1:]].tolist()
    assert reply.prompt_log_probs == pytest.approx([0, *expected], abs=1e-4)
    values, ids = truth[149:-1].topk(3)
    assert [list(top) for top in reply.top_log_probs] == ids.tolist()
    torch.testing.assert_close(torch.tensor([[*t.values()] for t in reply.top_log_probs]), values)
    assert llm.generate([5], max_tokens=1, **options).prompt_log_probs == [0]


def their_beams(model, prompt, width, eos, **options):
    ids = torch.tensor([prompt])
    made = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=24,
        eos_token_id=eos,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    lengths = (made.beam_indices >= 0).sum(1)
    rows = [row[len(prompt) :][:n].tolist() for row, n in zip(made.sequences, lengths, strict=True)]
    return rows, made.sequences_scores.tolist()


@pytest.fixture(scope="module")
def beam_cases(tiny):
    """Ends are made likely, so that beams finish at many lengths."""
    cases = []
    for index, (width, shared) in enumerate(
        [
            (2, {}),
            (3, {"length_penalty": 0.0}),
            (4, {"length_penalty": 2.0}),
            (4, {"length_penalty": 2.0, "early_stopping": True}),
            (5, {"length_penalty": -0.5}),
            (3, {"repetition_penalty": 1.4}),
            (8, {"length_penalty": 1.2}),
        ]
    ):
        prompt = random_ids(5 + 17 * index, seed=index)
        ours = {"logit_bias_ids": [2, 9], "logit_bias_weights": [2.5, 2], "stop_token_ids": [9]}
        ours |= {"beam_width": width, "num_return_sequences": width, "max_tokens": 24} | shared
        theirs = {"sequence_bias": [[[2], 2.5], [[9], 2.0]], "min_new_tokens": index} | shared
        cases.append(
            (
                prompt,
                ours | {"min_tokens": index},
                their_beams(tiny[1], prompt, width, [2, 9], **theirs),
            )
        )
    assert len({len(ids) for *_, (rows, _) in cases for ids in rows}) > 6
    return cases


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache_tokens": 4096},
        {"kv_cache_tokens": 4096, "kernels": "reference"},
        {"kv_cache_tokens": 144, "max_prefill_tokens": 20},
        {"kv_cache_tokens": 512, "max_batch_size": 3},
    ],
    ids=["roomy", "reference", "cramped", "narrow"],
)
def test_beams_of_mixed_widths_equal_transformers(tiny, beam_cases, settings):
    llm = LLM(str(tiny[0]), **settings)
    replies = llm.generate_many([case[:2] for case in beam_cases])
    for reply, (*_, (rows, scores)) in zip(replies, beam_cases, strict=True):
        assert sequences(reply) == rows
        assert [r.beam_score for r in (reply, *reply.others)] == pytest.approx(scores, rel=1e-4)
    assert llm._engine.stats().kv_pages_used == 0


def test_beams_share_pages_and_stream_what_they_agree_on(llm, tiny):
    prompt, options = random_ids(100), {"beam_width": 4, "max_tokens": 60, "ignore_eos": True}
    parts, pages = [], []
    for part in llm.stream(prompt, **options):
        parts.append(part)
        pages.append(llm._engine.stats().kv_pages_used)
    assert len(parts) > 2
    assert 7 < max(pages) <= 6 + 4 * 4
    expected = greedy(tiny[1], prompt, 60, num_beams=4, eos_token_id=None)
    assert [token for part in parts for token in part.token_ids] == expected
    assert "".join(part.text for part in parts) == llm.generate(prompt, **options).text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_p": 1.5}, "min_p: expected float <= 1.0"),
        ({"typical_p": 0}, "typical_p: expected float > 0"),
        ({"beam_width": 2, "num_return_sequences": 3}, "num_return_sequences: 3 is over beam_w"),
        ({"logit_bias_ids": [1, 2], "logit_bias_weights": [1]}, "logit_bias_weights: 1 values"),
        ({"logit_bias_ids": [323], "logit_bias_weights": [1]}, "logit_bias_ids: 323 is not in"),
        ({"logit_bias_ids": [3], "logit_bias_weights": [float("nan")]}, "logit_bias_weights"),
        ({"embedding_bias_words": ["a"]}, "embedding_bias_weights: 0 values"),
        ({"bad_words": ["🦑" * 4]}, "bad_words: one has 17 tokens, over 16"),
        ({"stop_words": ["\ud800"]}, "stop_words: .*surrogates"),
        ({"seed": 2**64}, "seed: "),
        ({"draft_logits": "x"}, "draft_logits: "),
        ({"stop_token_ids": [323]}, "stop_token_ids: 323"),
        ({"num_top_log_probs": 21}, "num_top_log_probs: expected int <= 20"),
        ({"draft_length": 64}, "draft_length: expected int <= 63"),
        ({"draft_input_ids": [1], "draft_logits": [[0.0] * 9]}, "draft_logits: .*row of 323"),
        ({"draft_input_ids": [1], "draft_logits": [[float("nan")] * 323]}, "draft_logits: .*NaN"),
        ({"speculation": "medusa"}, "speculation: .*needs its --draft-model"),
        ({"guided_decoding_guide": "a+"}, "guided_decoding_guide: .* takes none"),
        ({"guided_decoding_guide_type": "regex"}, "guided_decoding_guide: .* needs one"),
    ],
)
def test_a_bad_value_is_refused_by_name(llm, options, message):
    with pytest.raises(InvalidRequest, match=message):
        llm.generate(PROMPT, **options)
