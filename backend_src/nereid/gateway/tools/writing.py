"""Writes tools, calls and results into a conversation's text, if its template leaves them out."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import parse_json
from nereid.gateway.conversation import Part, Turn
from nereid.gateway.tools.syntax import SYNTAXES
from nereid_client import ToolCall
from nereid_client.parsing.argument_types import as_json

INSTRUCTIONS = """These functions are available:
<tools>
{tools}
</tools>
To use one, write its name and arguments like this:
{example}"""
EXAMPLE = ToolCall("", "the_function", '{"an_argument": "its value"}')


def with_tools_as_text(turns: list[Turn], tools: list[Any], form: str) -> list[Turn]:
    """Describes the tools within the first turn, as a template may refuse a system turn."""
    listed = "\n".join(map(as_json, tools))
    instructions = INSTRUCTIONS.format(tools=listed, example=written_calls([EXAMPLE], form))
    first, *others = turns
    parts: list[Part] = [instructions, "", *first.parts]
    if first.role == "system":
        parts = [*first.parts, "", instructions]
    return [replace(first, parts=parts), *others]


def with_calls_as_text(turns: list[Turn], form: str) -> list[Turn]:
    """Writes calls as text. If the template has no form of call, results become a user's text."""
    written: list[Turn] = []
    for at, turn in enumerate(turns):
        if turn.calls:
            parts = [*filter(None, turn.parts), written_calls(turn.calls, form)]
            written.append(replace(turn, parts=parts, calls=[]))
        elif turn.role != "tool" or form != "hermes":
            written.append(turn)
        else:
            if not (at and turns[at - 1].role == "tool"):  # some templates insist on alternation
                written.append(Turn("user"))
            written[-1].parts += ["<tool_response>", *turn.parts, "</tool_response>"]
    return written


def written_calls(calls: list[ToolCall], form: str) -> str:
    syntax = SYNTAXES[form]
    texts = [
        syntax.head_of(call.name) + syntax.arguments.write(_arguments(call)) + syntax.tail
        for call in calls
    ]
    between = syntax.between if syntax.between is not None else "\n"
    return syntax.opener + syntax.lead + between.join(texts) + syntax.closer


def _arguments(call: ToolCall) -> Any:
    with suppress(ApiError):  # those of a call that was cut short stay text
        return parse_json(call.arguments.encode() or b"{}")
    return call.arguments
