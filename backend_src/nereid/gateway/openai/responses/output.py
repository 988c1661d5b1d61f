"""A reply's events as a response object, and as the typed events that build it."""

import secrets
import time
from typing import Any

from nereid.gateway.assistant import AssistantEvent, ReplyEnd, ReplyStart
from nereid_client import ArgumentsDelta, CallEnd, CallStart, ReasoningDelta, TextDelta

ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
# By an item's type: what its text's events are named after.
TEXT_EVENTS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
}


def response_id_of(item_id: str) -> str:
    """An item's id is `PREFIX_KEY_INDEX`, and its response's is `resp_KEY`."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class ResponseWriter:
    def __init__(self, echoed: dict[str, Any]) -> None:
        """`echoed` has the fields that a response repeats from its request."""
        self._key = secrets.token_hex(24)  # whoever knows it can read the stored response
        self.response: dict[str, Any] = echoed | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        self._item: dict[str, Any] | None = None  # the open one, still without its text
        self._texts: list[str] = []
        self._written: list[dict[str, Any]] = []
        self._count = 0

    def write(self, events: list[AssistantEvent]) -> list[dict[str, Any]]:
        for event in events:
            match event:
                case ReplyStart():
                    self._emit("response.created", response=self.response)
                    self._emit("response.in_progress", response=self.response)
                case ReasoningDelta(text):
                    self._add_text("reasoning", text, summary=[], content=[])
                case TextDelta(text):
                    self._add_text("message", text, role="assistant", content=[])
                case CallStart(name, call_id):
                    self._open("function_call", call_id=call_id, name=name, arguments="")
                case ArgumentsDelta(text):
                    self._add_text("function_call", text)
                case CallEnd():
                    self._close("completed")
                case ReplyEnd():
                    self._end(event)
        return self._take_written()

    def fail(self, body: Any) -> list[dict[str, Any]]:
        """The last events of a stream that has failed, from the body of the error."""
        error = body["error"]
        codes = {
            "rate_limit_error": "rate_limit_exceeded",
            "invalid_request_error": "invalid_prompt",
        }
        failure = {"code": codes.get(error["type"], "server_error"), "message": error["message"]}
        if not self._count:
            self._emit("response.created", response=self.response)
        # OpenAI's package raises on the key `error`, and other clients read the flat fields.
        self._emit(
            "error", **{key: error[key] for key in ("code", "message", "param")}, error=error
        )
        self._emit(
            "response.failed", response=self.response | {"status": "failed", "error": failure}
        )
        return self._take_written()

    def _add_text(self, kind: str, text: str, **fields: Any) -> None:
        if not (self._item and self._item["type"] == kind):
            self._open(kind, **fields)
        self._texts.append(text)
        self._emit_for_item(f"{TEXT_EVENTS[kind]}.delta", delta=text)

    def _open(self, kind: str, **fields: Any) -> None:
        self._close()
        index = len(self.response["output"])
        item_id = f"{ID_PREFIXES[kind]}_{self._key}_{index}"
        self._item = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        self._emit("response.output_item.added", output_index=index, item=self._item)
        if kind != "function_call":
            self._emit_for_item("content_part.added", part=_part(kind, ""))

    def _close(self, status: str | None = None) -> None:
        if not (item := self._item):
            return
        kind, text, output = item["type"], "".join(self._texts), self.response["output"]
        if kind == "function_call":
            self._emit_for_item("function_call_arguments.done", name=item["name"], arguments=text)
            item = item | {"arguments": text, "status": status or "incomplete"}
        else:
            self._emit_for_item(f"{TEXT_EVENTS[kind]}.done", text=text)
            self._emit_for_item("content_part.done", part=_part(kind, text))
            item = item | {"content": [_part(kind, text)], "status": status or "completed"}
        self._emit("response.output_item.done", output_index=len(output), item=item)
        # A copy, because events that are yet to be sent hold the earlier one.
        self.response = self.response | {"output": [*output, item]}
        self._item, self._texts = None, []

    def _end(self, end: ReplyEnd) -> None:
        is_cut, usage = end.reason == "length", end.usage
        if not (self._item or self.response["output"]):  # clients expect an item, even if empty
            self._open("message", role="assistant", content=[])
        self._close("incomplete" if is_cut else None)
        self.response = self.response | {
            "status": "incomplete" if is_cut else "completed",
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        self._emit(f"response.{self.response['status']}", response=self.response)

    def _emit_for_item(self, name: str, /, **fields: Any) -> None:
        assert self._item
        if self._item["type"] != "function_call":
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        index = len(self.response["output"])
        self._emit(f"response.{name}", item_id=self._item["id"], output_index=index, **fields)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._written.append({"type": kind, "sequence_number": self._count, **fields})
        self._count += 1

    def _take_written(self) -> list[dict[str, Any]]:
        written, self._written = self._written, []
        return written


def _part(kind: str, text: str) -> dict[str, Any]:
    part = {"type": TEXT_EVENTS[kind], "text": text}
    return part | {"annotations": [], "logprobs": []} if kind == "message" else part
