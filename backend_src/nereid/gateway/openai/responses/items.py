"""A request's input items and tools, as parts of a conversation."""

from typing import Any, Literal

from msgspec import Struct

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import read_as
from nereid.gateway.conversation import ImagePart, Part, Turn
from nereid.gateway.tools.selection import ToolSelection
from nereid_client import ToolCall

TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


# The structs below allow unknown keys, because clients send back all that a response had.
class ItemContent(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None


class MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[ItemContent]


class ReasoningItem(Struct):
    content: list[ItemContent] | None = None
    summary: list[ItemContent] | None = None


class CallItem(Struct):
    call_id: str
    name: str
    arguments: str = ""


class CallOutputItem(Struct):
    call_id: str
    output: str | list[ItemContent]


def add_items(turns: list[Turn], items: list[dict[str, Any]], path: str) -> None:
    """Adds items to the turns. One reply's reasoning, text and calls become one turn."""
    for at, item in enumerate(items):
        _add_item(turns, item, f"{path}[{at}]")


def _add_item(turns: list[Turn], item: dict[str, Any], path: str) -> None:
    match item.get("type") or "message":
        case "message":
            message = read_as(MessageItem, item, at=f"{path}.")
            parts = _parts(message.content, f"{path}.content")
            if message.role == "assistant":
                _assistant_turn(turns).parts += parts
            else:
                turns.append(Turn("user" if message.role == "user" else "system", parts))
        case "reasoning":
            thought = read_as(ReasoningItem, item, at=f"{path}.")
            texts = _parts(thought.content or thought.summary or [], f"{path}.content")
            turn = _assistant_turn(turns)
            turn.reasoning = "\n\n".join(filter(None, [turn.reasoning, *map(str, texts)]))
        case "function_call":
            call = read_as(CallItem, item, at=f"{path}.")
            _assistant_turn(turns).calls.append(ToolCall(call.call_id, call.name, call.arguments))
        case "function_call_output":
            result = read_as(CallOutputItem, item, at=f"{path}.")
            parts = _parts(result.output, f"{path}.output")
            turns.append(Turn("tool", parts, call_id=result.call_id))
        case other:
            raise ApiError(f"{path}.type: this server does not support {other!r:.60}")


def _assistant_turn(turns: list[Turn]) -> Turn:
    if not (turns and turns[-1].role == "assistant"):
        turns.append(Turn("assistant"))
    return turns[-1]


def _parts(content: str | list[ItemContent], path: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [_part(part, f"{path}[{at}]") for at, part in enumerate(content)]


def _part(part: ItemContent, path: str) -> Part:
    fields = dict.fromkeys(TEXT_PARTS, "text") | {"refusal": "refusal", "input_image": "image_url"}
    if part.type not in fields:
        raise ApiError(f"{path}: this server does not read {part.type[:40]!r}")
    value: str | None = getattr(part, fields[part.type])
    if value is None:
        raise ApiError(f"{path}.{fields[part.type]}: it is required")
    return ImagePart(value, path) if part.type == "input_image" else value


def selection_of(
    tools: list[dict[str, Any]], choice: str | dict[str, Any], is_parallel: bool
) -> ToolSelection:
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        listed = choice.get("tools")
        allowed = (
            [_nested(x, "tool_choice.tools") for x in listed] if isinstance(listed, list) else None
        )
        choice = {
            "type": "allowed_tools",
            "allowed_tools": {"mode": choice.get("mode"), "tools": allowed},
        }
    elif isinstance(choice, dict):
        choice = _nested(choice, "tool_choice")
    nested = [_nested(tool, f"tools[{at}]") for at, tool in enumerate(tools)]
    return ToolSelection.from_request(nested, choice, is_parallel)


def _nested(tool: Any, path: str) -> dict[str, Any]:
    """A tool in the form of Chat Completions, which is the one that templates read."""
    if (kind := tool.get("type") if isinstance(tool, dict) else None) != "function":
        message = f"{path}.type: this server has only function tools, not {kind!r:.60}"
        raise ApiError(message, code="unsupported_parameter")
    keys = ("name", "description", "parameters", "strict")
    return {"type": "function", "function": {k: tool[k] for k in keys if tool.get(k) is not None}}
