"""Turns a conversation into the messages and variables that the model's chat template reads."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import parse_json
from nereid.gateway.conversation import Conversation, ImagePart, Part, Turn
from nereid.gateway.tools import writing
from nereid.text.template import Message
from nereid.text.thoughts import THINK
from nereid_client import ChatFormat, ToolCall

# These forms' templates render any JSON as arguments, even the text of a call that was cut short.
JSON_FORMS = ("hermes", "llama", "mistral", "mistral_list", "harmony")
# These forms' templates fail on a tool that lacks a description or parameters.
FORMS_WITH_WHOLE_TOOLS = ("harmony", "atem", "gemma")


def for_template(
    conversation: Conversation, chat_format: ChatFormat
) -> tuple[list[Message], dict[str, Any]]:
    """Returns the messages, and the options of Triton that say how to render them."""
    turns, tools = conversation.turns, conversation.tools.shown
    kept = len(turns) - conversation.continues_last_turn
    turns = [_with_own_reasoning(turn, chat_format) for turn in turns[:kept]] + turns[kept:]
    if not chat_format.shows_calls:
        turns = writing.with_calls_as_text(turns, chat_format.call_form)
    elif not chat_format.shows_parallel_calls:
        turns = _with_one_call_a_turn(turns)
    variables = dict(conversation.variables)
    if tools and not chat_format.shows_tools:
        turns = writing.with_tools_as_text(turns, tools, chat_format.call_form)
    elif tools:
        needs_whole = chat_format.call_form in FORMS_WITH_WHOLE_TOOLS
        variables["tools"] = list(map(_whole_tool, tools)) if needs_whole else tools
    is_on, effort, _ = conversation.thinking
    if effort:
        variables["reasoning_effort"] = effort
    if is_on or (is_on is None and effort not in (None, "none")):
        # Triton's `thinking` would refuse a model that cannot think, and agents ask it of all.
        variables = {"enable_thinking": True, "thinking": True} | variables
    options = {
        "chat_template_kwargs": variables or None,
        "thinking": False if is_on is False else None,
        "images": [x.data for turn in turns for x in turn.parts if isinstance(x, ImagePart)]
        or None,
    }
    return [_message(turn, chat_format) for turn in turns], options


def _message(turn: Turn, chat_format: ChatFormat) -> Message:
    others: dict[str, Any] = {
        "tool_calls": [_call(call, chat_format) for call in turn.calls],
        "tool_call_id": turn.role == "tool" and _call_id(turn.call_id, chat_format),
        "name": turn.name,
        chat_format.reasoning_key or "reasoning_content": turn.reasoning,
    }
    message = {"role": turn.role, "content": _content(turn.parts)}
    return message | {key: value for key, value in others.items() if value}


def _content(parts: list[Part]) -> str | list[dict[str, str]]:
    if not any(isinstance(part, ImagePart) for part in parts):
        return _text(parts)
    content = []
    for is_text, alike in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            content.append({"type": "text", "text": _text(list(alike))})
        else:
            content += [{"type": "image"} for _ in alike]
    return content


def _text(parts: list[Part]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def _call(call: ToolCall, chat_format: ChatFormat) -> Message:
    arguments: Any = call.arguments or "{}"
    if not chat_format.takes_arguments_as_text:
        with suppress(ApiError):
            arguments = parse_json(arguments.encode())
        if not (isinstance(arguments, dict) or chat_format.call_form in JSON_FORMS):
            arguments = {}
    function = {"name": call.name, "arguments": arguments}
    return {"id": _call_id(call.id, chat_format), "type": "function", "function": function}


def _call_id(given: str, chat_format: ChatFormat) -> str:
    """Mistral's templates demand 9 letters and digits."""
    if not chat_format.call_form.startswith("mistral") or (len(given) == 9 and given.isalnum()):
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:9]


def _whole_tool(tool: dict[str, Any]) -> dict[str, Any]:
    blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
    function = tool["function"]
    return tool | {"function": function | {k: x for k, x in blanks.items() if not function.get(k)}}


def _with_own_reasoning(turn: Turn, chat_format: ChatFormat) -> Turn:
    """Puts a thought where the template looks for it: under a key of its own, or in the text."""
    if turn.role != "assistant" or not chat_format.thought_marks:
        return turn
    (opening, closing), text = chat_format.thought_marks, _text(turn.parts)
    is_inline = chat_format.thought_marks == THINK
    if is_inline and chat_format.reasoning_key and not turn.reasoning and closing in text:
        thought, _, answer = text.partition(closing)
        reasoning = thought.strip().removeprefix(opening).strip()
        return replace(turn, parts=[answer.lstrip()], reasoning=reasoning)
    if is_inline and not chat_format.reasoning_key and turn.reasoning:
        block = f"{opening}\n{turn.reasoning}\n{closing}\n"
        return replace(turn, parts=[block, *(turn.parts or [""])], reasoning="")
    if chat_format.call_form == "harmony" and turn.calls and turn.reasoning and text:
        # Its template takes a call's text for reasoning, and refuses to have both.
        return replace(turn, parts=[], reasoning=f"{turn.reasoning}\n\n{text}")
    return turn


def _with_one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Turns several calls, followed by their results, into each call followed by its own."""
    arranged: list[Turn] = []
    waiting: list[ToolCall] = []  # the calls after a turn's first
    for at, turn in enumerate(turns):
        if turn.role != "tool":
            arranged += [Turn("assistant", calls=[call]) for call in waiting]
            # Results may come in any order, and the calls follow theirs.
            results = turns[at + 1 : at + 1 + len(turn.calls)]
            order = {result.call_id: place for place, result in enumerate(results)}
            calls = sorted(turn.calls, key=lambda call: order.get(call.id, len(order)))
            arranged.append(replace(turn, calls=calls[:1]))
            waiting = calls[1:]
            continue
        if waiting and arranged[-1].role == "tool":
            arranged.append(Turn("assistant", calls=[waiting.pop(0)]))
        arranged.append(turn)
    return arranged + [Turn("assistant", calls=[call]) for call in waiting]
