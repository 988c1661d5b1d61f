"""OpenAI's chat messages, as chat templates expect them."""

from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import parse_json
from nereid.text.template import Message


# The structs below allow unknown keys, because clients send back all that a reply had.
class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None


def for_template(messages: list[ChatMessage]) -> list[Message]:
    return [_converted(message, f"messages[{at}]") for at, message in enumerate(messages)]


def _converted(message: ChatMessage, path: str) -> Message:
    if message.content is None and message.role != "assistant":
        raise ApiError(f"{path}.content: it is required")
    others = {
        "tool_calls": [_call(call) for call in message.tool_calls or ()],
        "tool_call_id": message.tool_call_id,
        "name": message.name,
        "reasoning_content": message.reasoning_content,
    }
    role = "system" if message.role == "developer" else message.role
    content = _text(message.content or "", f"{path}.content")
    return {"role": role, "content": content} | {key: x for key, x in others.items() if x}


def _text(content: str | list[ContentPart], path: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for at, part in enumerate(content):
        if part.type not in ("text", "refusal"):
            raise ApiError(f"{path}[{at}]: the model reads only text, not {part.type[:40]!r}")
        if (text := getattr(part, part.type)) is None:
            raise ApiError(f"{path}[{at}].{part.type}: it is required")
        texts.append(text)
    return "\n".join(texts)


def _call(call: ToolCall) -> Message:
    # The API has the arguments as text, and templates as an object.
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(ApiError):  # those of a call that was cut short stay text
            arguments = parse_json(arguments.encode())
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id or "", "type": "function", "function": function}
