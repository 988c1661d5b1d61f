"""A request's content blocks and tools, as parts of a conversation."""

from typing import Any, Literal

from msgspec import Struct

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import StrictBody, read_as
from nereid.gateway.conversation import ImagePart, Part, Turn
from nereid.gateway.tools.selection import ToolSelection
from nereid_client import ToolCall
from nereid_client.parsing.argument_types import as_json

# Claude Code begins its system prompt with a block that changes each time, and would spoil the
# prefix cache. It is meant for Anthropic's billing, not for the model.
BILLING_BLOCK = "x-anthropic-billing-header:"


# The structs below allow unknown keys, such as `cache_control`: every prefix is cached anyway.
class BlockSource(Struct):
    type: str
    url: str | None = None
    media_type: str | None = None
    data: str | None = None


class ContentBlock(Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    source: BlockSource | str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None


class MessageParam(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]


class ToolResult(Struct):
    content: str | list[ContentBlock] = ""


class ToolChoiceParam(StrictBody):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


def turns_of(system: str | list[ContentBlock], messages: list[MessageParam]) -> list[Turn]:
    parts = [x for x in _parts(system, "system") if x and not str(x).startswith(BILLING_BLOCK)]
    turns = [Turn("system", parts)] if parts else []
    for at, message in enumerate(messages):
        content = message.content
        blocks = [ContentBlock("text", content)] if isinstance(content, str) else content
        for place, block in enumerate(blocks):
            _add_block(turns, message, block, f"messages[{at}].content[{place}]")
    return turns


def _add_block(turns: list[Turn], message: MessageParam, block: ContentBlock, path: str) -> None:
    """Adds a block to the turns. As at Anthropic, messages of one role in a row are one turn."""
    if block.type == "tool_result" and message.role == "user":
        result = read_as(ToolResult, {"content": block.content}, at=f"{path}.")
        parts = _parts(result.content, f"{path}.content")
        marked: list[Part] = ["The tool failed:", *parts] if block.is_error else parts
        turns.append(Turn("tool", marked, call_id=_required(block, "tool_use_id", path)))
        return
    if not (turns and turns[-1].role == message.role):
        turns.append(Turn(message.role))
    turn, is_reply = turns[-1], message.role == "assistant"
    if is_reply and block.type == "thinking":
        turn.reasoning = "\n\n".join(filter(None, [turn.reasoning, block.thinking]))
    elif is_reply and block.type == "tool_use":
        call_id, name = (_required(block, key, path) for key in ("id", "name"))
        turn.calls.append(ToolCall(call_id, name, as_json(block.input or {})))
    elif not (is_reply and block.type == "redacted_thinking"):  # which only Anthropic can read
        turn.parts.append(_part(block, path))


def _parts(content: str | list[ContentBlock], path: str) -> list[Part]:
    if isinstance(content, str):
        return [content]
    return [_part(block, f"{path}[{at}]") for at, block in enumerate(content)]


def _part(block: ContentBlock, path: str) -> Part:
    source = block.source if isinstance(block.source, BlockSource) else BlockSource("")
    match block.type, source.type:
        case "text", _:
            return _required(block, "text", path)
        case "image", "url":
            return ImagePart(_required(source, "url", f"{path}.source"), path)
        case "image", "base64":
            data = _required(source, "data", f"{path}.source")
            return ImagePart(f"data:{source.media_type or ''};base64,{data}", path)
        case "document", "text":
            return _required(source, "data", f"{path}.source")
    kind = f"{block.type} {source.type}".strip()
    raise ApiError(f"{path}: this server does not read a block of {kind[:60]!r} there")


def _required(given: ContentBlock | BlockSource, name: str, path: str) -> str:
    value: str | None = getattr(given, name)
    if value is None:
        raise ApiError(f"{path}.{name}: it is required")
    return value


def selection_of(tools: list[dict[str, Any]], choice: ToolChoiceParam) -> ToolSelection:
    nested = [_nested(tool, f"tools[{at}]") for at, tool in enumerate(tools)]
    modes = {"any": "required", "tool": {"function": {"name": choice.name}}}
    mode: Any = modes.get(choice.type, choice.type)
    return ToolSelection.from_request(nested, mode, not choice.disable_parallel_tool_use)


def _nested(tool: dict[str, Any], path: str) -> dict[str, Any]:
    """A tool in the form of Chat Completions, which is the one that templates read."""
    if (kind := tool.get("type")) not in (None, "custom"):
        message = f"{path}.type: this server has only the client's own tools, not {kind!r:.60}"
        raise ApiError(message, code="unsupported_parameter")
    names = {"name": "name", "description": "description", "input_schema": "parameters"}
    names["strict"] = "strict"
    function = {name: tool[key] for key, name in names.items() if tool.get(key) is not None}
    return {"type": "function", "function": function}
