"""A guide that waits for the end of a thought, and a budget that brings that end."""

import json
import re

import pytest
import transformers

from nereid import LLM
from nereid.text.thoughts import HARMONY, THINK, ThoughtTracker
from support.models import save_tiny, sentencepiece_style_tokenizer, user

TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
TEMPLATES = {
    "a token": (THINK, TURNS + " a:{{ '<think>' if opens }}"),
    "spelled out": (THINK, TURNS + " a:{{ '<think>' if opens }}"),
    "harmony": (HARMONY, TURNS + "<|start|>assistant{{ '" + HARMONY.opening + "' if opens }}"),
}
GUIDES = [
    ("regex", "[0-9]{3}", "[0-9]{3}"),
    ("json_schema", json.dumps({"enum": [[1], [2]]}), r"\[[12]\]"),
    ("ebnf_grammar", 'root ::= "(" ("a" | "b") ")"', r"\([ab]\)"),
]
OPENED = {"chat_template_kwargs": {"opens": True}}


@pytest.fixture(scope="module", params=TEMPLATES)
def thinker(request, tmp_path_factory):
    """A random model, its tokenizer and its marks."""
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), sentencepiece_style_tokenizer()
    marks, tokenizer.chat_template = TEMPLATES[request.param]
    if request.param != "spelled out":
        names = re.findall("<.*?>", "".join(marks) + "<tool_call>")
        tokenizer.add_tokens([transformers.AddedToken(x, normalized=False) for x in names])
    save_tiny(folder, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    return LLM(str(folder), kv_cache_tokens=2048, threads=1), tokenizer, marks


def guided(kind, guide):
    options = {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
    return options | {"guide_after_thought": True}


def in_ascii(tokenizer):
    """A guide allows only whole characters in a thought, which a random model would not keep to."""
    ids = [tokenizer.convert_tokens_to_ids(f"<0x{byte:02X}>") for byte in range(256)] + [0, 1, 2]
    ids = [x for at, x in enumerate(ids) if not 32 <= at < 127]
    return {"logit_bias_ids": ids, "logit_bias_weights": [-100] * len(ids)}


@pytest.mark.parametrize(
    "search",
    [{}, {"temperature": 2, "seed": 1, "num_return_sequences": 3}, {"beam_width": 3}],
    ids=["greedy", "samples", "beams"],
)
def test_a_thought_is_free_until_its_budget_and_then_the_guide_holds(thinker, search):
    llm, tokenizer, marks = thinker
    asked = OPENED | in_ascii(tokenizer) | search | {"max_tokens": 60}
    for kind, guide, pattern in GUIDES:
        reply = llm.generate(user("the sea"), thinking_budget=7, **guided(kind, guide), **asked)
        for each in (reply, *reply.others):
            assert each.finish_reason == "eos"
            assert re.fullmatch(rf"(?s).*{re.escape(marks.closing)}\s*{pattern}", each.text)
            thought = each.text.partition(marks.closing)[0]
            assert len(tokenizer.decode(each.token_ids[:7])) >= len(thought.strip())
        if not search:
            assert reply.token_ids[:7] == llm.generate(user("the sea"), **asked).token_ids[:7]


@pytest.mark.parametrize("speculation", ["off", "ngram"])
def test_after_a_budget_without_a_guide_the_model_goes_on_by_itself(thinker, speculation):
    llm, tokenizer, marks = thinker
    asked = {"ignore_eos": True, "speculation": speculation}
    free = llm.generate(user("the sea"), max_tokens=5, **OPENED, **asked)
    reply = llm.generate(user("the sea"), max_tokens=40, thinking_budget=5, **OPENED, **asked)
    assert reply.token_ids[:5] == free.token_ids
    assert reply.text.startswith(free.text + marks.closing)
    prompt = tokenizer.apply_chat_template(user("the sea"), opens=True, return_dict=False)
    assert (
        llm.generate(prompt + reply.token_ids[:30], max_tokens=10, **asked).token_ids
        == reply.token_ids[30:]
    )


def test_a_model_that_may_choose_can_think_first_or_answer_at_once(thinker):
    llm, tokenizer, marks = thinker
    first = "<0x3C>" if marks.opening not in tokenizer.vocab and marks == THINK else None
    first = tokenizer.convert_tokens_to_ids(first or re.match("<.*?>", marks.opening)[0])
    asked = guided("regex", "[0-9]{3}") | {"thinking_budget": 0, "logit_bias_ids": [first]}
    eager, unwilling = (
        llm.generate(user("the sea"), logit_bias_weights=[x], **asked) for x in (50, -50)
    )
    assert re.fullmatch(re.escape("".join(marks)) + r"\s*\d{3}", eager.text)
    assert re.fullmatch(r"\d{3}", unwilling.text) or unwilling.text[0].isspace()


def test_unless_asked_a_guide_holds_from_the_first_token(thinker):
    asked = guided("regex", "[0-9]{3}") | {"guide_after_thought": False}
    assert re.fullmatch(r"\d{3}", thinker[0].generate(user("a"), **asked, **OPENED).text)


def test_only_the_very_end_of_a_prompt_opens_a_thought():
    prompts = ["<think>\n", "<think>\n\n</think>\n\n", "User: <think> is a tag. Assistant:"]
    assert list(map(THINK.state_after, prompts)) == ["open", "closed", "undecided"]
    assert HARMONY.state_after("Hello" + HARMONY.closing) == "undecided"


@pytest.mark.parametrize(
    ("pieces", "count"),
    [(["\n", "<th", "ink>a", "b</", "think", ">c", "d"], 6), (["<th", "at>", "</think>"], 0)],
)
def test_a_thoughts_tokens_are_counted_however_its_marks_are_cut(pieces, count):
    thought = ThoughtTracker(THINK, is_open=False)
    for piece in pieces:
        thought.add(piece.encode())
    assert (thought.tokens, thought.is_over) == (count, True)
