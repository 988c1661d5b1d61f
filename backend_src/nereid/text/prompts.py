"""Checks a prompt before it costs any work."""

import re
from typing import Any

import msgspec

from nereid.errors import InvalidRequest
from nereid.text.template import Message

MAX_MESSAGES = 8192
# An escaped backslash or a whole surrogate pair is matched only to be passed over.
_SURROGATE_ESCAPES = re.compile(
    rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.I
)


def decode_json(text: bytes) -> Any:
    """Parses JSON. Half a surrogate pair, which a client leaves in a cut text, becomes U+FFFD."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        mended = _SURROGATE_ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], text)
        return msgspec.json.decode(mended)


def check_size(field: str, size: int, limit: int) -> None:
    if size > limit:
        raise InvalidRequest(f"{field}: {size} bytes is over the limit of {limit}")


def parse_messages(text: str) -> list[Message]:
    try:
        return check_messages(decode_json(text.removeprefix("\ufeff").encode()))
    except (msgspec.DecodeError, RecursionError) as cause:
        raise InvalidRequest(f"messages: {cause}") from None


def check_messages(messages: Any) -> list[Message]:
    """Checks each message's role and content. Other keys pass, as some templates read them."""
    if not isinstance(messages, list):
        raise InvalidRequest('messages: expected a list of {"role": ..., "content": ...}')
    if len(messages) > MAX_MESSAGES:
        raise InvalidRequest(
            f"messages: {len(messages)} messages are over the limit of {MAX_MESSAGES}"
        )
    for index, message in enumerate(messages):
        calls_tools = isinstance(message, dict) and message.get("tool_calls")
        for key in ["role"] if calls_tools and not message.get("content") else ["role", "content"]:
            value = message.get(key) if isinstance(message, dict) else None
            if key == "content" and value and isinstance(value, list):
                _check_parts(value, f"messages[{index}].content")
            elif not isinstance(value, str):
                raise InvalidRequest(f"messages[{index}]: expected a string under {key!r}")
    return messages


def _check_parts(parts: list[Any], field: str) -> None:
    for index, part in enumerate(parts):
        match part:
            case {"type": "text", "text": str()}:
                pass
            case _ if part != {"type": "image"}:
                raise InvalidRequest(
                    f'{field}[{index}]: expected {{"type": "text", "text": ...}}, or '
                    '{"type": "image"} for the next of `images`'
                )
