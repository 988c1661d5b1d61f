import gc
import json
import random
import re
import threading
import weakref
from collections import defaultdict

import numpy as np
import pytest

from nereid import LLM, InvalidRequest, Overloaded
from nereid.engine.search import grammar
from nereid.model.checkpoint import open_checkpoint
from nereid.options import Options
from nereid.text.tokenizer import Tokenizer
from support.models import SMOL, greedy, random_ids, save_tiny
from support.server import wait_until

PROMPT = random_ids(20)
LARGE = "(a{1000}){50}"  # about 20 MiB, once compiled
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "legs": {"type": "integer", "minimum": 0, "maximum": 8},
        "home": {"enum": ["sea", "land"]},
    },
    "required": ["name", "legs", "home"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(str(tiny[0]), kv_cache_tokens=2048)


def guided(kind, guide):
    return {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}


@pytest.mark.parametrize(
    "search",
    [
        {},
        {"temperature": 2, "seed": 1, "num_return_sequences": 6},
        {"beam_width": 4, "num_return_sequences": 4},
        {"ignore_eos": True, "min_tokens": 200},
    ],
    ids=["greedy", "samples", "beams", "unwilling to end"],
)
def test_a_random_model_is_held_to_a_schema_a_regex_and_a_grammar(llm, search):
    pattern = r"(the|a) [a-z]{2,5}, [0-9]{2}🦑"
    guides = [
        guided("json_schema", json.dumps(SCHEMA)),
        guided("regex", pattern),
        guided("ebnf_grammar", 'root ::= "(" ("a" | "b") ("c" | "d") ")"'),
        guided("ebnf_grammar", 'start: "(" /[ab][cd]/ ")"'),
    ]
    replies = llm.generate_many([(PROMPT, guide) for guide in guides], **search)
    texts = [[each.text for each in (reply, *reply.others)] for reply in replies]
    assert {len(own) for own in texts} == {search.get("num_return_sequences", 1)}
    assert {reply.finish_reason for reply in replies} == {"eos"}
    for animal in map(json.loads, texts[0]):
        assert list(animal) == ["name", "legs", "home"]
        assert (len(animal["name"]) <= 6, animal["legs"] in range(9)) == (True, True)
        assert animal["home"] in ("sea", "land")
    assert all(re.fullmatch(pattern, text) for text in texts[1])
    assert all(re.fullmatch(r"\([ab][cd]\)", text) for text in texts[2] + texts[3])


def test_a_reply_may_end_only_where_the_guide_allows(llm):
    eager = {"logit_bias_ids": [2], "logit_bias_weights": [100]}
    assert llm.generate(PROMPT, **guided("regex", "xyz+"), **eager).text == "xyz"
    assert llm.generate(PROMPT, **guided("regex", "xyz+"), **eager, min_tokens=5).text == "xyzzz"
    assert llm.generate(PROMPT, **guided("regex", "1;2"), stop_token_ids=[3 + ord(";")]).text == "1"
    assert llm.generate(PROMPT, guided_decoding_guide_type="json", max_tokens=1).text == "{"


def test_beams_return_fewer_sequences_if_the_guide_has_fewer(llm):
    reply = llm.generate(PROMPT, **guided("regex", "[12]"), beam_width=4, num_return_sequences=4)
    assert sorted(each.text for each in (reply, *reply.others)) == ["1", "2"]


@pytest.mark.parametrize(
    ("kind", "guide", "message"),
    [
        ("json_schema", "{", "truncated"),
        ("json_schema", "[" * 30000, ""),
        ("json_schema", '{"type": "obj"}', "Invalid type: obj"),
        ("json_schema", "false", "Unsatisfiable"),
        ("json_schema", " " * 65537, "length <= 65536"),
        ("regex", "a\\", "lone backslash"),
        ("ebnf_grammar", 'root ::= "a"\n' * 257, "257 GBNF rules"),
        ("regex", "(", "unclosed group"),
        ("regex", r"[^\s\S]", "no text can match"),
        ("ebnf_grammar", "root ::= (", "Expected"),
        ("ebnf_grammar", "start: " + "(" * 20000, "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_guide_is_refused_and_harms_no_other(llm, tiny, kind, guide, message):
    bystander = llm.stream(PROMPT, max_tokens=30)
    ids = next(bystander).token_ids
    with pytest.raises(InvalidRequest, match=f"guided_decoding_guide: .*{message}"):
        llm.generate(PROMPT, **guided(kind, guide))
    assert ids + [t for part in bystander for t in part.token_ids] == greedy(tiny[1], PROMPT, 30)


@pytest.mark.parametrize("name", ["a", "A"], ids=["rules", "terminals"])
def test_the_longest_chain_of_rules_does_not_overflow_the_stack(llm, monkeypatch, name):
    monkeypatch.setattr(grammar, "LIMIT_SECONDS", 60)
    rules = "".join(f"{name}{i}:{name}{i + 1}\n" for i in range(5600))
    guide = f'start: {name}0\n{rules}{name}5600: "x"'
    assert llm.generate(PROMPT, **guided("ebnf_grammar", guide)).text == "x"


def test_bad_words_that_leave_no_token_are_an_error(llm):
    with pytest.raises(InvalidRequest, match="no token is left"):
        llm.generate(PROMPT, **guided("regex", "7"), bad_words=["7"])


@pytest.mark.parametrize("stuck_at", [1, 3], ids=["compiling", "later"])
def test_a_slow_guide_holds_up_nobody_and_is_refused_in_the_end(tiny, monkeypatch, stuck_at):
    llm, release, calls = LLM(str(tiny[0]), kv_cache_tokens=256), threading.Event(), []
    work = grammar.Constraint._work

    def stuck(constraint, reach):
        calls.append(constraint)
        return work(constraint, lambda: (len(calls) == stuck_at and release.wait(60), reach())[1])

    monkeypatch.setattr(grammar.Constraint, "_work", stuck)
    monkeypatch.setattr(grammar, "LIMIT_SECONDS", 60)
    slow = (PROMPT, guided("regex", "a{40}"))
    outputs = llm._run([llm._check(*slow), llm._check(PROMPT, {"max_tokens": 30})])
    assert next(index for index, output in outputs if output.is_last) == 1
    monkeypatch.setattr(grammar, "LIMIT_SECONDS", 0)
    with pytest.raises(InvalidRequest, match="too complex"):
        list(outputs)
    release.set()
    assert llm._engine.stats().kv_pages_used == 0


def test_large_guides_are_bounded_together_and_leave_room_for_smaller_ones(llm, monkeypatch):
    engine, memory = llm._engine, llm._engine._grammars.memory
    monkeypatch.setattr(engine._scheduler, "admits_new", False)  # all wait, and hold their guides

    def submit(name, regex):
        """Gives the error, if the guide is refused."""
        engine.submit(name, PROMPT, Options(max_tokens=3, **guided("regex", regex)))
        root, outputs = engine._active[name].branches[0], []
        wait_until(lambda: outputs.extend(engine.step()) or outputs or not root.paused)
        return [(output.error_code, output.error) for output in outputs]

    assert submit("first", LARGE) == []
    size = engine.stats().guide_bytes
    assert size > 10 << 20
    monkeypatch.setattr(memory, "_limit", 2 * size)
    ((code, message),) = submit("refused", LARGE)
    assert code == Overloaded.code
    assert f"other requests' guides hold {size >> 20} MiB" in message
    engine.cancel("first")
    assert submit("second", LARGE) == submit("smaller", "(b{1000}){9}") == []
    monkeypatch.setattr(memory, "_limit", 0)
    assert submit("ordinary", "c{9}") == []

    engine._scheduler.admits_new, texts = True, defaultdict(str)
    while engine.busy:
        for output in engine.step():
            texts[output.request_id] += engine.tokenizer.decode(output.ids)
    assert texts == {"second": "aaa", "smaller": "bbb", "ordinary": "ccc"}
    assert engine.stats().guide_bytes == 0


def test_a_guide_that_fails_is_freed_without_a_collection(llm, monkeypatch, request):
    constraints, work = weakref.WeakSet(), grammar.Constraint._work

    def failing(constraint, reach):
        constraints.add(constraint)
        return work(constraint, reach if constraint._screen else lambda: 1 / 0)

    monkeypatch.setattr(grammar.Constraint, "_work", failing)
    gc.disable()
    request.addfinalizer(gc.enable)
    llm._engine.submit("fails", PROMPT, Options(max_tokens=9, **guided("regex", "c{9}")))
    wait_until(lambda: any("ZeroDivisionError" in x.error for x in llm._engine.step()))
    llm.generate(PROMPT, max_tokens=2)  # the engine may keep its last step
    wait_until(lambda: not constraints, 5)


def test_a_request_that_outgrows_its_guide_harms_no_other_with_the_same(smol_tokenizer):
    """A copy of a matcher shares its lexer, and so the lexer's limits and errors."""
    tokenizer = Tokenizer(open_checkpoint(SMOL).tokenizer)
    grammars = grammar.Grammars(tokenizer, len(smol_tokenizer), [2], batch_size=2)
    options, choose = Options(**guided("regex", "x[a-z]{5}|y(.*[a-m].{40})#")), random.Random(0)

    def after(constraint, token):
        wait_until(constraint.is_ready)
        return constraint.after(token, is_forked=False)

    def outgrow(constraint):
        for _ in range(500):
            wait_until(constraint.is_ready)
            bits = np.unpackbits(constraint.mask.allowed.view(np.uint8), bitorder="little")
            constraint = after(constraint, int(choose.choice(np.flatnonzero(bits))))

    x, y = smol_tokenizer.convert_tokens_to_ids(["x", "y"])
    simple, costly = (grammars.start(name, options) for name in ("simple", "costly"))
    simple = after(simple, x)
    with pytest.raises(InvalidRequest, match="lexer error"):
        outgrow(after(costly, y))
    wait_until(after(simple, x).is_ready)


@pytest.mark.parametrize("vocab_size", [288, 300, 400])
@pytest.mark.parametrize("shapes", ["dynamic", "static"])
def test_a_model_may_have_fewer_tokens_than_its_tokenizer_or_more(tmp_path, vocab_size, shapes):
    """The tokenizer has 320, and "he" and "in" are among its last."""
    save_tiny(tmp_path, vocab_size=vocab_size)
    llm = LLM(str(tmp_path), kv_cache_tokens=256, shapes=shapes, warmup_seconds=0)
    options = guided("regex", "(he|in){4}") | {"temperature": 5, "num_return_sequences": 4}
    reply = llm.generate([5, 6, 7], seed=0, **options)
    assert all(re.fullmatch("(he|in){4}", each.text) for each in (reply, *reply.others))
