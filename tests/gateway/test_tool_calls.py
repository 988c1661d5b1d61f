"""Calls in the forms that models write them, cut up in any way."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nereid_client import ArgumentsDelta, CallStart, ReplyParser, TextDelta
from support.replies import card_of, parsed, part

TRICKY = {"code": 'say "}]" \\', "tag": "</tool_call>", "deep": [{"é": None}]}
ARGUMENTS = json.dumps(TRICKY, ensure_ascii=False)
RUN = f'{{"name": "run", "arguments": {ARGUMENTS}}}'
LLAMA_RUN = RUN.replace("arguments", "parameters")
NOW = '{"name":"now","arguments":{}}'
ONE, BOTH = [("run", TRICKY)], [("run", TRICKY), ("now", {})]


def parser(max_calls=None):
    return ReplyParser(card_of(), [{"name": "run"}, {"name": "now"}], max_calls=max_calls)


def parse(pieces, max_calls=None):
    turn = parsed(parser(max_calls), pieces)
    return turn.text, [[call.name, call.arguments] for call in turn.calls]


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{RUN}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>", "", BOTH),
        (f"Let me see.\n<tool_call>{RUN}</tool_call> Done.", "Let me see.Done.", ONE),
        (f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "run"}}</tool_call>', "", ONE),
        (json.dumps({"name": "run", "arguments": ARGUMENTS}), "", ONE),
        ('<tool_call>{"name": "now"}', "", [("now", {})]),
        (LLAMA_RUN, "", ONE),
        (f"<|python_tag|>{LLAMA_RUN}; {NOW}", "", BOTH),
        ('{"type": "function", ' + LLAMA_RUN[1:], "", ONE),
        (f'[TOOL_CALLS] [{RUN[:-1]}, "id": "abcdefghi"}}, {NOW}]', "", BOTH),
        (f"Yes[TOOL_CALLS]run[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]a1[ARGS]{{}}", "Yes", BOTH),
    ],
)
def test_calls_are_found_whole_or_letter_by_letter(text, content, calls):
    for pieces in ([text], [*text]):
        said, found = parse(pieces)
        assert (said, [(name, json.loads(x)) for name, x in found]) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        "a < b, and <tool \n",
        " [1, 2] is a list",
        '{"name": "Ada", "arguments": {}}',
        f"Write {NOW} to call it.",
        "<tool_call>{not json}</tool_call>",
        '<tool_call>{"name": "ru',
        "[TOOL_CALLS]other[ARGS]{}",
        '{"a": ' + "[" * 3000 + "]" * 3000 + "}",
    ],
    ids=lambda text: text[:20],
)
def test_anything_else_stays_text(text):
    assert parse([text]) == parse([*text]) == (text, [])


def test_text_and_arguments_are_passed_on_as_they_come():
    own = parser()
    assert own.feed(part("Sure. <tool")) == [TextDelta("Sure.")]
    events = own.feed(part('_call>{"name": "run", "arguments": {"a'))
    assert events == [CallStart("run"), ArgumentsDelta('{"a')]


def test_without_parallel_calls_only_the_first_is_kept():
    assert parse([f"[{NOW}, {RUN}]"], max_calls=1) == ("", [["now", "{}"]])


@given(
    st.lists(
        st.sampled_from(
            [
                RUN,
                NOW,
                NOW[:20],
                "<tool_call>",
                "</tool_call>",
                "[TOOL_CALLS]",
                "[ARGS]",
                "now",
                *'{}[]"\\< ,a',
            ]
        ),
        min_size=1,
        max_size=12,
    )
)
def test_how_a_reply_is_cut_makes_no_difference(pieces):
    text = "".join(pieces)
    assert parse(pieces) == parse([text]) == parse([*text])
