"""The messages of Chat Completions, as parts of a conversation."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from nereid.gateway.api_error import ApiError
from nereid.gateway.conversation import ImagePart, Part, Turn
from nereid.text.prompts import MAX_MESSAGES
from nereid_client import ToolCall
from nereid_client.parsing.argument_types import as_json


# The structs below allow unknown keys, because clients send back all that a reply had.
class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | dict[str, Any] | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class MessageCall(Struct):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    tool_calls: list[MessageCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


ChatMessages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]


def turns_of(messages: list[ChatMessage]) -> list[Turn]:
    return [_turn(message, f"messages[{at}].content") for at, message in enumerate(messages)]


def _turn(message: ChatMessage, path: str) -> Turn:
    if message.content is None and message.role != "assistant":
        raise ApiError(f"{path}: it is required")
    content = message.content or ""
    return Turn(
        "system" if message.role == "developer" else message.role,
        [content]
        if isinstance(content, str)
        else [_part(part, f"{path}[{at}]") for at, part in enumerate(content)],
        reasoning=message.reasoning_content or message.reasoning or "",
        calls=list(map(_call, message.tool_calls or ())),
        call_id=message.tool_call_id or "",
        name=message.name or "",
    )


def _part(part: ContentPart, path: str) -> Part:
    if part.type not in ("text", "refusal", "image_url"):
        raise ApiError(f"{path}: this server does not read {part.type[:40]!r}")
    value = getattr(part, part.type)
    if isinstance(value, dict):
        value = value.get("url")
    if not isinstance(value, str):
        raise ApiError(f"{path}: its {part.type} is required")
    return ImagePart(value, path) if part.type == "image_url" else value


def _call(call: MessageCall) -> ToolCall:
    arguments = call.function.arguments or ""
    text = arguments if isinstance(arguments, str) else as_json(arguments)
    return ToolCall(call.id or "", call.function.name, text)
