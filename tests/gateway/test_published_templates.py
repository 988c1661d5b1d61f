"""Each published template is its own oracle: what it renders of a turn must be read back as that.

The turn takes the gateway's whole way, from a conversation to the prompt, and from the text that
the turn added to events. The grammar must allow that same text.
"""

import json
import random
import re
from functools import cache

import llguidance
import pytest

from nereid.engine.search.guides import compile_guide
from nereid.gateway.conversation import Conversation, Thinking, Turn
from nereid.gateway.prompting import for_template
from nereid.gateway.tools.grammars import reply_grammar
from nereid.gateway.tools.selection import ToolSelection
from nereid.gateway.tools.syntax import SYNTAXES
from nereid.options import PromptOptions
from nereid.text.chat_format import chat_format
from nereid.text.template import render
from nereid.text.thoughts import ThoughtMarks
from nereid_client import ReplyParser, ToolCall
from nereid_client.parsing.argument_types import as_json
from nereid_client.parsing.events import REASONING_KEYS
from support.replies import card_of, parsed
from support.templates import published_templates

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
END_OF_TURN = re.compile(
    r"(<\|(im_end|eot_id|eot|return|call|user|observation|end|END_OF_TURN_TOKEN)\|>|<turn\|>|</s>"
    r"|<\|tool_response>|<end_of_(turn|utterance)>|<\uff5cend\u2581of\u2581sentence\uff5c>)\s*\Z"
)
FORMS = {
    "deepseek_r1_distill": "hermes",  # its template drops calls, so they are written into the text
    "deepseekv3": "deepseek_v3",
    "diffusion_gemma": "gemma",
    "gemma4": "gemma",
    "glm4moe": "glm",
    "gptoss": "harmony",
    "lfm2_2_5_vl": "python",
    "lfm2_2_5": "python_unescaped",
    "lfm2": "python",
    "llama3_": "llama",
    "muse": "atem",
    "nemotron": "qwen_xml",
    "qwen3_5": "qwen_xml",
    "qwen3_6": "qwen_xml",
    "qwen3_8": "qwen_xml",
    "qwen": "hermes",
}
TEXT = {"type": "string", "description": "Any."}
PROPERTIES = {
    "code": TEXT,
    "days": {"type": "integer"},
    "empty": TEXT,
    "flag": {"type": "boolean"},
    "from": {"type": "object", "properties": {"at": {"type": "array"}, "name": TEXT}},
    "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    "port": TEXT,
    "tags": {"type": "array", "items": {"type": "string"}},
}
ARGUMENTS = {
    "code": " if a < b:\n\tsay('é, ü)', \"}]\\n\")  # C:\\new </b> 🦀\n",
    "days": -3,
    "empty": "",
    "flag": False,
    "from": {"at": [1.5, True], "name": "a:b"},
    "limit": None,
    "port": "29200",
    "tags": ["x y", "true"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tides.", "parameters": schema}}
    for name, schema in [
        ("tide", {"type": "object", "properties": PROPERTIES, "required": ["port"]}),
        ("tide-table", {"type": "object", "properties": {}}),
    ]
]
CALLS = [("tide", ARGUMENTS), ("tide-table", {})]
THOUGHT = 'Maybe <tool_call>{"name": "tide", "arguments": {}}</tool_call>.\n\nOr not.'
QUESTION = Turn("user", ["When is the tide?"])


@cache
def templates():
    """Those that have tools or reasoning."""
    return {k: x for k, x in published_templates().items() if re.search("tool|think|reasoning", x)}


@cache
def card(name):
    return card_of(**chat_format(templates()[name], SPECIAL))


def prompt(name, turns, opens_reply=True, tools=TOOLS):
    selection = ToolSelection.from_request(tools, "auto", True)
    variables = {"add_generation_prompt": opens_reply}
    conversation = Conversation(turns, selection, Thinking(True), variables)
    messages, options = for_template(conversation, card(name).chat_format)
    how = PromptOptions(chat_template_kwargs=json.dumps(options["chat_template_kwargs"]))
    return render(templates()[name], SPECIAL, messages, how)


def reply_to(name, reasoning, text, calls):
    """What the template writes of a turn, whether that begins in a thought, and what is kept."""
    chat = card(name).chat_format
    calls = calls if chat.shows_parallel_calls else calls[:1]
    sent = [ToolCall(f"call_{at}", x[0], as_json(x[1])) for at, x in enumerate(calls)]
    turn = Turn("assistant", [text], reasoning, sent)
    before, after = prompt(name, [QUESTION]), prompt(name, [QUESTION, turn], opens_reply=False)
    shared = before
    if not after.startswith(before):  # the template leaves the thought out of a finished turn
        shared = before[: before.rindex(chat.thought_marks[0])]
    is_open = chat.thought_marks and ThoughtMarks(*chat.thought_marks).state_after(shared) == "open"
    written = END_OF_TURN.sub("", after[len(shared) :])
    return written, bool(is_open), (reasoning * (reasoning in written), text, calls)


def in_random_pieces(text, seed):
    cuts = sorted(random.Random(seed).sample(range(len(text)), len(text) // 4))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def test_each_templates_form_is_found():
    assert len(templates()) == 50
    for name in templates():
        form = next(form for start, form in FORMS.items() if name.startswith(start))
        assert card(name).chat_format.call_form == form, name
        assert "Tides." in prompt(name, [QUESTION]), name


@pytest.mark.parametrize(
    ("text", "calls"),
    [("At noon,\n\nor so.", []), ("", CALLS), ("Let me see.", CALLS[:1])],
    ids=["an answer", "calls", "text and a call"],
)
def test_a_rendered_turn_comes_back_equal(text, calls):
    thoughts = 0
    for name in templates():
        # These forms have no place for text beside a call.
        is_lost = calls and card(name).chat_format.call_form in ("llama", "harmony", "atem")
        written, is_open, expected = reply_to(name, THOUGHT, "" if is_lost else text, calls)
        for pieces in ([written], [*written], *(in_random_pieces(written, x) for x in range(3))):
            turn = parsed(ReplyParser(card(name), TOOLS), pieces, is_open)
            found = [(call.name, json.loads(call.arguments)) for call in turn.calls]
            assert (turn.reasoning, turn.text.strip(), found) == expected, name
        thoughts += bool(turn.reasoning)
    assert thoughts > 30


def test_a_tool_loop_leaves_the_prompt_before_as_a_prefix():
    """Up to where the reply began, so that the cache serves it."""
    for name in templates():
        turns = [QUESTION]
        for step in range(10):
            call = ToolCall(f"call_{step}", "tide", json.dumps({"port": f"Port {step}"}))
            turns += [Turn("assistant", [], f"Step {step}.", [call])]
            done = prompt(name, turns, opens_reply=False)
            turns += [Turn("tool", [f"High at {step}."], call_id=call.id)]
            following = prompt(name, turns)
            assert f"High at {step}." in following, name
            through_call = done[: done.rindex(f"Port {step}")]
            assert following.startswith(through_call), name


def test_parallel_calls_reach_a_template_that_takes_one_at_a_time():
    calls = [ToolCall(x, "tide", json.dumps({"port": x})) for x in ("Cork", "Brest")]
    results = [Turn("tool", [f"{x} is high"], call_id=x) for x in ("Brest", "Cork")]
    for name in ("llama3_1", "gptoss"):
        text = prompt(name, [QUESTION, Turn("assistant", calls=calls), *results])
        order = ['"Brest"', "Brest is high", '"Cork"', "Cork is high"]
        assert sorted(order, key=text.index) == order


def test_a_bare_tool_and_a_call_that_was_cut_short_render_everywhere():
    cut = Turn("assistant", calls=[ToolCall("call_1", "now", '{"po')])
    turns = [QUESTION, cut, Turn("tool", ["It failed."], call_id="call_1")]
    for name in templates():
        assert "It failed." in prompt(name, turns, tools=[{"function": {"name": "now"}}]), name


@pytest.fixture(scope="module", params=["marks are tokens", "marks are spelled"])
def tokenizers(request, smol_tokenizer):
    """The tokenizer, and llguidance's of it."""
    own = type(smol_tokenizer.backend_tokenizer).from_str(smol_tokenizer.backend_tokenizer.to_str())
    if request.param == "marks are tokens":
        marks = re.findall(
            r"<[^<>\s=]+>", str(SYNTAXES) + '<arg_key></arg_key><arg_value></arg_value><|"|>'
        )
        own.add_special_tokens(sorted(set(marks)))
    return own, llguidance.LLTokenizer(own.to_str(), own.get_vocab_size(), [2])


def allows(tokenizers, name, text, choice="required", answer_schema=None, tools=TOOLS):
    own, theirs = tokenizers
    selection = ToolSelection.from_request(tools, choice, True)
    syntax = SYNTAXES[card(name).chat_format.call_form]
    grammar = reply_grammar(selection, syntax, own.token_to_id, answer_schema)
    matcher = compile_guide(theirs, "ebnf_grammar", grammar)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(own.encode(text).ids) and matcher.is_accepting()


ONE_OF_EACH_FORM = ["qwen2_5", "qwen3_8", "nemotron_3_nano", "glm4moe", "llama3_1", "gemma4_v5"]
ONE_OF_EACH_FORM += ["lfm2_v2", "deepseekv3", "gptoss", "muse_glimmer"]


def calls_written(name, calls):
    written, _, _ = reply_to(name, "", "", calls)
    return written if name in ("gptoss", "muse_glimmer") else written.split("</think>")[-1].strip()


@pytest.mark.parametrize("name", ONE_OF_EACH_FORM)
def test_the_grammar_allows_the_templates_calls_only_if_they_fit(tokenizers, name):
    good = ARGUMENTS | {"code": "a < b"}
    assert allows(tokenizers, name, calls_written(name, [("tide", good), CALLS[1]]))
    assert allows(tokenizers, name, calls_written(name, [("tide", {"port": "Cork"})]))
    for wrong in ({"days": 3}, {"days": 1.5, "port": "a"}, {"port": "a", "unlisted": 1}):
        assert not allows(tokenizers, name, calls_written(name, [("tide", wrong)])), wrong
    assert not allows(tokenizers, name, calls_written(name, [("other", {})]))
    assert not allows(tokenizers, name, reply_to(name, "", "Hello", [])[0])


@pytest.mark.parametrize("name", ONE_OF_EACH_FORM)
def test_a_strict_tool_or_a_format_leaves_the_choice_to_the_model(tokenizers, name):
    header = SYNTAXES[card(name).chat_format.call_form].answer_header
    good, bad = (calls_written(name, [("tide", x)]) for x in ({"port": "a"}, {"days": 1}))
    loose = calls_written(name, [("tide-table", {"any": "a"})])
    strict = [{"function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
    for text in (good, bad, loose, header + "It is {high} <b>now</b>", header + '{"a": 1}'):
        assert allows(tokenizers, name, text, "auto", tools=strict) == (text != bad), text
    schema = json.dumps({"type": "object", "required": ["high"]})
    for text in (good, header + '{"high": 1}'):
        assert allows(tokenizers, name, text, "auto", schema), text
    for text in (bad, header + '{"low": 1}', header + "Hello"):
        assert not allows(tokenizers, name, text, "auto", schema), text


@pytest.mark.parametrize("name", ["qwen3_8", "glm4moe", "gemma4_v5", "lfm2_v2"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"enum": ["a", "ab", 1]}, ["a", "ab", 1], ["b", 2]),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["ab", "a/c"], ["a", "abcd"]),
        ({"type": "string", "pattern": r"^(?!-)[a-z/-]+\d$"}, ["a-/1"], ["-a1", "ab", "a\u0663"]),
        ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29", "today"]),
        ({"type": ["integer", "null"], "minimum": 2}, [2, None], [1, "a"]),
        ({"$ref": "#/$defs/Tree"}, [{"kids": [{"kids": []}]}], [{"kids": [1]}, {}]),
        ({"type": "array", "minItems": 1, "maxItems": 2}, [[1], [1, "a"]], [[], [1, 2, 3]]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_is_enforced_where_arguments_are_not_json(tokenizers, name, schema, good, bad):
    kids = {"kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}}
    tree = {"type": "object", "properties": kids, "required": ["kids"]}
    parameters = {"properties": {"x": schema}, "required": ["x"], "$defs": {"Tree": tree}}
    tools = [{"function": {"name": "tide", "parameters": parameters}}]
    for value in good + bad:
        text = calls_written(name, [("tide", {"x": value})])
        assert allows(tokenizers, name, text, tools=tools) == (value in good), text


@pytest.mark.parametrize("name", ONE_OF_EACH_FORM)
def test_a_strict_tool_leaves_another_tools_argument_names_free(tokenizers, name):
    strict = [{"function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
    text = calls_written(name, [("tide-table", {"-n": 1, "marée": "a"})])
    assert allows(tokenizers, name, text, "auto", tools=strict)


def test_descriptions_do_not_count_towards_a_grammars_limit(tokenizers):
    named = {"description": {"type": "string", "description": "Long. " * 20_000}}
    tools = [{"function": {"name": "tide", "parameters": {"properties": named}}}]
    for value in ("a", 1):
        text = calls_written("qwen2_5", [("tide", {"description": value})])
        assert allows(tokenizers, "qwen2_5", text, tools=tools) == (value == "a")


def test_a_thought_is_sent_once_and_renders_as_under_every_key():
    """A history's thoughts count towards the limit on a prompt's bytes."""
    call = ToolCall("call_1", "tide", "{}")
    turns = [
        QUESTION,
        Turn("assistant", [], "Hm, hm.", [call]),
        Turn("tool", ["a"], call_id=call.id),
    ]
    for name, template in templates().items():
        conversation = Conversation(turns, ToolSelection.from_request(TOOLS, "auto", True))
        messages, options = for_template(conversation, card(name).chat_format)
        assert json.dumps(messages).count("Hm, hm.") == 1, name
        how = PromptOptions(chat_template_kwargs=json.dumps(options["chat_template_kwargs"] or {}))
        sent = render(template, SPECIAL, messages, how)
        next(x for x in messages if x["role"] == "assistant").update(
            dict.fromkeys(REASONING_KEYS, "Hm, hm.")
        )
        assert sent == render(template, SPECIAL, messages, how), name


def test_a_template_that_is_named_for_tools_gets_them_without_a_form_of_call():
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
    conversation = Conversation([QUESTION], ToolSelection.from_request(TOOLS, "auto", True))
    found = card_of(**chat_format(template, SPECIAL, is_for_tools=True)).chat_format
    messages, options = for_template(conversation, found)
    assert messages == [{"role": "user", "content": QUESTION.parts[0]}]
    assert options["chat_template_kwargs"] == {"tools": TOOLS}
