"""What models write beyond their templates' tidy turns, in each form of call."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nereid.gateway.conversation import Conversation, Turn
from nereid.gateway.prompting import for_template
from nereid.gateway.tools.selection import ToolSelection
from nereid.gateway.tools.syntax import SYNTAXES
from nereid.gateway.tools.writing import written_calls
from nereid.text.chat_format import CALL_FORMS, chat_format
from nereid.text.lark import MARK
from nereid_client import ArgumentsDelta, CallStart, ChatFormat, ReplyParser, ToolCall
from support.replies import card_of, contents, parsed, part

TYPES = {"port": {"type": "string"}, "days": {"$ref": "#/$defs/Days"}}
PARAMETERS = {"properties": TYPES, "$defs": {"Days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}]
CORK, BREST = (
    f'<tool_call>{{"name": "tide", "arguments": {{"port": "{x}"}}}}</tool_call>'
    for x in ("Cork", "Brest")
)


def read(form, pieces, is_open=False, **how):
    return contents(parsed(ReplyParser(card_of(call_form=form), TOOLS, **how), pieces, is_open))


def tide(**arguments):
    return [("tide", json.dumps(arguments))]


@pytest.mark.parametrize("is_open", [False, True])
def test_a_call_inside_a_thought_is_no_call(is_open):
    thought = f"{'' if is_open else '<think>'}Maybe {CORK} no.</think>"
    pieces = [*thought, *BREST]
    assert read("hermes", pieces, is_open) == (f"Maybe {CORK} no.", "", tide(port="Brest"))
    assert read("hermes", pieces, is_open, inline_reasoning=True) == (
        "",
        thought,
        tide(port="Brest"),
    )


def xml(arguments):
    return f"<tool_call>\n<function=tide>\n{arguments}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("form", "text", "calls"),
    [
        ("qwen_xml", xml("<parameter=port>\n29200\n</parameter>\n"), tide(port="29200")),
        (
            "qwen_xml",
            xml("<parameter=days>3</parameter><parameter=x>[1]</parameter>"),
            tide(days=3, x=[1]),
        ),
        ("qwen_xml", xml("<parameter=days>\nNaN\n</parameter>\n"), tide(days="NaN")),
        (
            "qwen_xml",
            xml("<parameter=port>\na</parameter>b\n</parameter>\n"),
            tide(port="a</parameter>b"),
        ),
        ("qwen_xml", "<tool_call><function=tide></tool_call>", tide()),
        (
            "glm",
            "<tool_call>tide<arg_key>port</arg_key><arg_value>1</arg_value></tool_call>",
            tide(port="1"),
        ),
        (
            "gemma",
            '<|tool_call>call:tide{port: 1, days:<|"|>2<|"|>}<tool_call|>',
            tide(port="1", days=2),
        ),
        (
            "python",
            '<|tool_call_start|>[tide(port="\\ud83e", x=null)]',
            tide(port="\ud83e", x=None),
        ),
        (
            "harmony",
            "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{}",
            tide(),
        ),
    ],
)
def test_a_call_takes_its_types_from_the_schema_and_may_be_untidy(form, text, calls):
    assert read(form, [text]) == read(form, [*text]) == ("", "", calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("qwen_xml", "Use <tool_call> like <tool_call>\n<function=other>\n</function>"),
        ("gemma", "<|tool_call>call:tide{port:Cork}<tool_call|>"),
        ("gemma", "<|tool_call>call:tide" + "{a:" * 3000 + "}" * 3000 + "<tool_call|>"),
        ("python", "<|tool_call_start|>[tide(port=open('a'))]<|tool_call_end|>"),
        ("python", "<|tool_call_start|>[tide('Cork'), tide()]<|tool_call_end|>"),
        ("python", "<|tool_call_start|>[tide(days=1e999)]<|tool_call_end|>"),
        ("harmony", '{"held": "by a guide"}'),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_call_stays_text(form, text):
    assert read(form, [text]) == read(form, [*text]) == ("", text, [])


def test_a_mark_within_guided_text_is_text():
    text = json.dumps({"example": "<tool_call><function=tide></function>"})
    assert read("qwen_xml", [text], is_guided=True) == ("", text, [])


def test_a_call_that_has_slipped_past_a_strict_grammar_is_text():
    bare = '{"name": "tide", "arguments": {}}'
    assert read("hermes", [bare], is_strict=True) == ("", bare, [])
    assert read("hermes", [bare]) == ("", "", tide())


def test_a_string_between_tags_is_passed_on_as_it_comes():
    parser = ReplyParser(card_of(call_form="qwen_xml"), TOOLS)
    events = parser.feed(part('<tool_call>\n<function=tide>\n<parameter=port>\nSay "a'))
    assert events == [CallStart("tide"), ArgumentsDelta('{"port": "Say \\"a')]


@pytest.mark.parametrize("form", CALL_FORMS)
def test_a_form_is_written_found_and_read_alike(form):
    calls = [ToolCall("", *x) for x in tide(port="probe_value's", days=2)]
    assert read(form, [*written_calls(calls, form)])[2] == tide(port="probe_value's", days=2)
    if form != "python_unescaped":  # which differs only in what its template writes
        probe = written_calls([ToolCall("", "probe_tool", '{"text": "a"}')], form)
        assert chat_format(probe.replace("{", "{{ '{' }}"), {})["call_form"] == form


@pytest.mark.parametrize("form", CALL_FORMS)
@settings(max_examples=40)
@given(data=st.data())
def test_how_a_reply_is_cut_makes_no_difference(form, data):
    call = written_calls([ToolCall("", *tide(port="a")[0])], form)
    words = [call, call[: len(call) // 2], *MARK.split(call), "<think>", "</think>", *'{}"\\<\n a']
    pieces = data.draw(st.lists(st.sampled_from(words), min_size=1, max_size=10))
    text = "".join(pieces)
    assert read(form, pieces) == read(form, [text]) == read(form, [*text, ""])


@pytest.mark.parametrize("form", CALL_FORMS)
def test_no_part_makes_the_parser_read_earlier_text_again(form):
    syntax, filler = SYNTAXES[form], ' a<b {"[\n' * 300
    call = written_calls([ToolCall("", *tide(port=filler)[0])], form)
    for text in (f"<think>{filler}</think>{filler}{call}", " " * 3000, (syntax.opener + "{") * 300):
        parser = ReplyParser(card_of(call_form=form), TOOLS)
        for at in range(0, len(text), 4):
            parser.feed(part(text[at : at + 4]))
            assert len(parser._scanner._text) < 32  # the new text, and the beginning of a mark


def test_a_template_without_tools_has_them_written_into_the_messages():
    calls = [ToolCall("call_1", *tide(port="Cork")[0])] * 2
    results = [Turn("tool", [x], call_id="call_1") for x in ("noon", "night")]
    turns = [Turn("user", ["When?"]), Turn("assistant", calls=calls), *results]
    conversation = Conversation(turns, ToolSelection.from_request(TOOLS, "auto", True))
    (question, reply, answers), options = for_template(conversation, ChatFormat())
    assert (options["chat_template_kwargs"], answers["role"], "tool_calls" in reply) == (
        None,
        "user",
        False,
    )
    assert json.dumps(TOOLS[0]) in question["content"]
    assert read("hermes", [reply["content"]]) == ("", "", tide(port="Cork") * 2)
    assert answers["content"].index("noon") < answers["content"].index("night")
