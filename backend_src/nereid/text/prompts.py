"""Checks a prompt before it costs any work."""

from typing import Any

import msgspec

from nereid.errors import InvalidRequest
from nereid.text.template import Message

MAX_MESSAGES = 8192


def check_size(field: str, size: int, limit: int) -> None:
    if size > limit:
        raise InvalidRequest(f"{field}: {size} bytes is over the limit of {limit}")


def parse_messages(text: str) -> list[Message]:
    try:
        return check_messages(msgspec.json.decode(text.removeprefix("\ufeff")))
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
            if not isinstance(message, dict) or not isinstance(message.get(key), str):
                raise InvalidRequest(f"messages[{index}]: expected a string under {key!r}")
    return messages
