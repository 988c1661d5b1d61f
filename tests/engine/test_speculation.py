"""No drafter changes a reply. The networks are trained here, so that drafts are often right."""

import io
import re
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import pytest
import torch

from nereid import LLM, StartupError
from nereid.cli.main import make_parser
from nereid.engine.speculation.cost import StepCost
from nereid.training.prompts import read_prompts
from support.models import (
    PASSAGE,
    edit_json,
    greedy,
    random_ids,
    save_tiny,
    sentencepiece_style_tokenizer,
    user,
)
from support.traffic import assert_alike

TRAINED = ["medusa", "eagle", "eagle3", "redrafter"]
QUESTION = user("tell me about the sea.")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that has learned to recite a few words, and itself when half taught."""
    folder = tmp_path_factory.mktemp("speculation")
    model = save_tiny(folder / "model", "mistral", sliding_window=24)
    save_tiny(folder / "draft")
    text = torch.tensor(
        sentencepiece_style_tokenizer().encode(PASSAGE[:130].lower().replace(" ", "") * 3)
    )
    for parameter in model.parameters():
        parameter.data *= 0.2 if parameter.dim() > 1 else 1
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(150):
        batch = text[torch.randint(1, 130, (12, 1)) + torch.arange(32)]
        with torch.enable_grad():
            model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (60, 149):
            model.save_pretrained(folder / ("draft" if step == 60 else "model"))
    return folder


@pytest.fixture(scope="module")
def tokens_a_step(folder):
    edit_json(folder / "model" / "generation_config.json", num_beams=2)  # which it must not follow
    flags = [f"--model={folder / 'model'}", f"--out={folder}", "--tokens=4000", "--epochs=8"]
    arguments = make_parser().parse_args(["train-drafter", *TRAINED, *flags])
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as progress:
        assert arguments.run(arguments) == 0
    edit_json(folder / "model" / "generation_config.json", num_beams=1)
    assert "Training medusa" in progress.getvalue()
    return {n: float(x) for n, x in re.findall(r"(\w+): ([\d.]+) tokens", printed.getvalue())}


@pytest.fixture(scope="module")
def off(folder):
    return LLM(str(folder / "model"), kv_cache_tokens=4096, speculation="off")


@pytest.fixture(scope="module")
def cases(off):
    plain = off.generate(QUESTION, max_tokens=100, ignore_eos=True)
    ids, letters = plain.token_ids, re.findall(r"[a-z]\w", plain.text[20:])
    regex = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "(ab|cd| the){20,30}"}
    options = [
        {},
        {"temperature": 0.7, "seed": 1},
        {"temperature": 1, "seed": 2, "top_k": 20, "min_p": 0.05, "num_return_sequences": 3},
        {"repetition_penalty": 1.05, "presence_penalty": 0.3, "frequency_penalty": 0.1},
        {"logit_bias_ids": ids[:2], "logit_bias_weights": [-2, 2], "bad_words": letters[:3]},
        regex,
        regex | {"temperature": 1, "seed": 3},
        {"beam_width": 3, "max_tokens": 20},
        *({"stop_token_ids": [ids[at]], "min_tokens": at - 3} for at in range(40, 46)),
        *({"stop_words": [word]} for word in letters[:3]),
        *({"max_tokens": count} for count in (1, 2, 3, 50, 51)),
    ]
    shared = {"max_tokens": 100, "ignore_eos": True, "return_log_probs": True}
    cases = [(QUESTION, shared | own) for own in options]
    cases += [(random_ids(20) * 11, shared), (random_ids(255), shared)]  # to the context's end
    return cases, off.generate_many(cases)


def everything(replies):
    return [
        [(s.token_ids, s.text, s.finish_reason, s.log_probs) for s in (reply, *reply.others)]
        for reply in replies
    ]


@pytest.mark.parametrize("kind", TRAINED)
def test_a_short_training_beats_a_bigram_table_on_held_out_prompts(tokens_a_step, kind):
    assert tokens_a_step[kind] > tokens_a_step["bigram"] > 1


@pytest.mark.parametrize("kind", ["ngram", "jacobi", "lookahead", "draft", *TRAINED, "auto"])
@pytest.mark.parametrize("pool", [4096, 272], ids=["roomy", "cramped"])
def test_replies_have_the_same_bits_as_without_speculation(request, folder, cases, kind, pool):
    weights = {"auto": "eagle3"}.get(kind, kind)
    if weights in TRAINED:
        request.getfixturevalue("tokens_a_step")
    settings = {"draft_model": str(folder / weights)} if (folder / weights).exists() else {}
    llm = LLM(str(folder / "model"), kv_cache_tokens=pool, speculation=kind.rstrip("3"), **settings)
    llm._engine._speculator.auto.cost = StepCost({1: 1, 512: 1.5})
    assert everything(llm.generate_many(cases[0])) == everything(cases[1])
    stats = llm._engine.stats()
    assert stats.drafted_tokens_total > stats.accepted_tokens_total > 20
    assert (stats.kv_pages_used, bool(stats.preemptions_total)) == (0, pool == 272)
    if pool_of_drafter := getattr(llm._engine._speculator.auto._network, "_pool", None):
        assert pool_of_drafter.available == pool_of_drafter.page_count


@pytest.mark.parametrize(
    ("kind", "pool"),
    [("off", 272), ("auto", 4096), ("lookahead", 272), ("draft", 4096), ("eagle3", 4096)],
)
def test_static_shapes_give_the_same_replies(folder, cases, tokens_a_step, kind, pool):
    settings = {"draft_model": str(folder / kind)} if (folder / kind).exists() else {}
    settings |= {"kv_cache_tokens": pool, "speculation": kind.rstrip("3"), "max_prefill_tokens": 99}
    llm = LLM(str(folder / "model"), shapes="static", max_buckets=20, **settings)
    llm._engine._speculator.auto.cost = StepCost({1: 1, 512: 1.5})
    assert_alike(llm.generate_many(cases[0]), cases[1])
    stats = llm._engine.stats()
    assert (stats.accepted_tokens_total > 20) == (kind != "off")
    assert (stats.kv_pages_used, stats.late_shapes_total) == (0, 0)
    assert bool(stats.preemptions_total) == (pool == 272)


def test_trees_are_verified_by_the_reference_ops_too(folder, cases, tokens_a_step):
    llm = LLM(
        str(folder / "model"),
        kernels="reference",
        speculation="eagle",
        draft_model=str(folder / "eagle"),
    )
    replies = llm.generate_many(cases[0][:3])
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in cases[1][:3]]
    assert replies[0].details.num_accepted_tokens


def test_a_supplied_draft_is_taken_as_far_as_it_is_right(tiny):
    llm, prompt = LLM(str(tiny[0]), kv_cache_tokens=512, speculation="off"), random_ids(20)
    truth = greedy(tiny[1], prompt, 30)

    def run(draft, **options):
        reply = llm.generate(prompt, max_tokens=30, draft_input_ids=draft, **options)
        assert reply.token_ids == truth[: len(reply.token_ids)]
        return len(reply.token_ids), reply.details.num_steps, reply.details.num_accepted_tokens

    assert run(truth) == (30, 1, 29)
    assert run(truth, draft_length=4) == (30, 6, 24)
    assert run([*truth[:7], 0, *truth[8:]]) == (30, 23, 7)
    assert run(truth, speculation="off") == (30, 30, 0)
    assert run(truth[:5], stop_token_ids=[truth[2]]) == (3, 1, 3)


def test_drafts_with_logits_are_taken_by_rejection_sampling(tiny):
    llm, prompt, draws = LLM(str(tiny[0]), speculation="off"), random_ids(5), 2000

    def shares(ids):
        values, tokens = tiny[1](torch.tensor([ids])).logits[0, -1].topk(3)
        return dict(zip(tokens.tolist(), values.softmax(0).tolist(), strict=True))

    truth = {
        (a, b): p * q for a, p in shares(prompt).items() for b, q in shares([*prompt, a]).items()
    }

    def skewed(ids):
        logits = np.full(323, -np.inf)
        logits[[*shares(ids), 0]] = np.log([0.15, 0.25, 0.5, 0.1])
        return logits

    rng, first = np.random.default_rng(0), skewed(prompt)
    second = {token: skewed([*prompt, token]) for token in [*shares(prompt), 0]}
    requests = []
    for seed in range(draws):
        a = int(rng.choice(323, p=np.exp(first)))
        b = int(rng.choice(323, p=np.exp(second[a])))
        draft = {"draft_input_ids": [a, b], "draft_logits": [first, second[a]]}
        requests.append((prompt, draft | {"seed": seed}))
    replies = llm.generate_many(requests, temperature=1, top_k=3, max_tokens=2, ignore_eos=True)
    counts = Counter(tuple(reply.token_ids) for reply in replies)
    assert set(counts) == set(truth)
    chi_squared = sum((counts[pair] - p * draws) ** 2 / (p * draws) for pair, p in truth.items())
    assert chi_squared < 26.1  # once in a thousand, with 8 degrees of freedom
    overlap = sum(min(p, np.exp(first[token])) for token, p in shares(prompt).items())
    accepted = np.mean([reply.details.num_accepted_tokens for reply in replies])
    assert accepted == pytest.approx(overlap, abs=0.04)


def test_auto_follows_acceptance_and_load_and_a_request_can_opt_out(tiny):
    llm = LLM(str(tiny[0]), kv_cache_tokens=8192)
    llm._engine._speculator.auto.cost = StepCost({1: 1, 4: 1.1, 8: 1.6, 16: 3.2})
    echo = {"logit_bias_ids": [7], "logit_bias_weights": [99], "max_tokens": 100}
    noise = {"temperature": 100, "seed": 0, "max_tokens": 100, "ignore_eos": True}
    noise |= {"logit_bias_ids": list(range(40)), "logit_bias_weights": [9999] * 40}

    def drafted_in_a_step(replies):
        return max(r.details.num_drafted_tokens / r.details.num_steps for r in replies)

    assert drafted_in_a_step([llm.generate([5], **echo)]) > 4
    assert drafted_in_a_step([llm.generate([5], **noise)]) < 1
    assert drafted_in_a_step(llm.generate_many([[5]] * 16, **echo)) == 0
    assert drafted_in_a_step([llm.generate([5], speculation="off", **echo)]) == 0


def test_a_jacobi_window_is_the_size_asked_for_and_reaches_its_fixed_point(tiny, monkeypatch):
    llm = LLM(str(tiny[0]), kv_cache_tokens=512, speculation="jacobi")
    submit, windows = llm._engine.runner.submit, []

    def spy(segments):
        windows.append(segments[0].tokens[1:])
        return submit(segments)

    monkeypatch.setattr(llm._engine.runner, "submit", spy)
    reply = llm.generate([5], max_tokens=20, draft_length=9, ignore_eos=True)
    assert len(windows[0]) == len(windows[1]) == 9
    assert windows[0][0] != reply.token_ids[0]
    iterated = tiny[1](torch.tensor([[5, *windows[0]]])).logits[0].argmax(-1).tolist()
    assert windows[1] == iterated[1:]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"\xef\xbb\xbfone \r\n\r\ntwo\r\none"),
        ("a.JSONL", b'\xef\xbb\xbf{"prompt": "one"}\r\n\r\n{"prompt": "two", "kind": 1}'),
    ],
)
def test_a_prompt_file_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert sorted(read_prompts(tmp_path / name)) == [["one"], ["two"]]


def test_a_bad_prompt_line_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "one"}\n\n{"text": "two"}')
    with pytest.raises(StartupError, match=r"a\.jsonl, line 3: expected an object"):
        read_prompts(tmp_path / "a.jsonl")


def test_auto_does_not_give_up_the_prefix_cache_for_eagle(folder, tokens_a_step):
    llm = LLM(str(folder / "model"), kv_cache_tokens=512, draft_model=str(folder / "eagle"))
    ways = ["auto", "auto", "eagle"]
    replies = [llm.generate(random_ids(70), max_tokens=5, speculation=way) for way in ways]
    assert [reply.cached_tokens for reply in replies] == [0, 64, 0]
