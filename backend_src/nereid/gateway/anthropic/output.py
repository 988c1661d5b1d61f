"""A reply's events as a message, and as the typed events that build it."""

import secrets
from typing import Any

from nereid.gateway.api_error import ApiError
from nereid.gateway.assistant import AssistantEvent, ReplyEnd, ReplyStart, Usage
from nereid.gateway.bodies import parse_json
from nereid_client import ArgumentsDelta, CallEnd, CallStart, ReasoningDelta, TextDelta

STOP_REASONS = {"eos": "end_turn", "stop": "end_turn", "calls": "tool_use", "length": "max_tokens"}
# By a block's type: the type of its deltas, and their field.
DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
# Nothing checks a thought's signature, but clients send a thought back only if it has one.
SIGNATURE = "dW5zaWduZWQ="


class MessageWriter:
    def __init__(self, model_name: str, max_tokens: int | None) -> None:
        self.message: dict[str, Any] = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }
        self._max_tokens = max_tokens
        self._block: dict[str, Any] | None = None  # the open one, still without its text
        self._texts: list[str] = []
        self._written: list[dict[str, Any]] = []

    def write(self, events: list[AssistantEvent]) -> list[dict[str, Any]]:
        for event in events:
            match event:
                case ReplyStart(usage):
                    empty = self.message | {"content": [], "usage": _usage(usage)}
                    self._written.append({"type": "message_start", "message": empty})
                case ReasoningDelta(text):
                    self._add_text("thinking", text, thinking="", signature="")
                case TextDelta(text):
                    self._add_text("text", text, text="")
                case CallStart(name, call_id):
                    self._open("tool_use", id=call_id, name=name, input={})
                case ArgumentsDelta(text):
                    self._add_text("tool_use", text)
                case CallEnd():
                    self._close()
                case ReplyEnd():
                    self._end(event)
        written, self._written = self._written, []
        return written

    def _add_text(self, kind: str, text: str, /, **fields: Any) -> None:
        if not (self._block and self._block["type"] == kind):
            self._open(kind, **fields)
        self._texts.append(text)
        delta_type, field = DELTAS[kind]
        self._emit("content_block_delta", delta={"type": delta_type, field: text})

    def _open(self, kind: str, **fields: Any) -> None:
        self._close()
        self._block = {"type": kind, **fields}
        self._emit("content_block_start", content_block=self._block)

    def _close(self) -> None:
        if not self._block:
            return
        block, text = dict(self._block), "".join(self._texts)
        if block["type"] == "tool_use":
            block["input"] = _input(text)
        else:
            block[block["type"]] = text
        if block["type"] == "thinking":
            block["signature"] = SIGNATURE
            self._emit(
                "content_block_delta", delta={"type": "signature_delta", "signature": SIGNATURE}
            )
        self._emit("content_block_stop")
        self.message["content"].append(block)
        self._block, self._texts = None, []

    def _end(self, end: ReplyEnd) -> None:
        self._close()
        reason = "stop_sequence" if end.stop_word else STOP_REASONS[end.reason]
        if end.reason == "length" and end.usage.completion_tokens != self._max_tokens:
            reason = "model_context_window_exceeded"
        delta, usage = {"stop_reason": reason, "stop_sequence": end.stop_word}, _usage(end.usage)
        self.message |= delta | {"usage": usage}
        self._written.append({"type": "message_delta", "delta": delta, "usage": usage})
        self._written.append({"type": "message_stop"})

    def _emit(self, kind: str, **fields: Any) -> None:
        self._written.append({"type": kind, "index": len(self.message["content"]), **fields})


def _input(arguments: str) -> Any:
    """A call's `input`. Bad JSON is wrapped, since {} would run the tool with its defaults."""
    try:
        return parse_json(arguments.encode())
    except ApiError:
        return {"INVALID_JSON": arguments}


def _usage(usage: Usage) -> dict[str, Any]:
    """Anthropic's `input_tokens` are only those that did not come from the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
