"""The events of a reply, and the whole turn that they add up to."""

import json
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


@dataclass(frozen=True)
class ArgumentsDelta:
    """More of the latest call's arguments, as JSON text whatever form the model wrote them in."""

    text: str


@dataclass(frozen=True)
class CallEnd:
    """The latest call's arguments are whole. A call that was cut short has no such event."""


ReplyEvent = TextDelta | ReasoningDelta | CallStart | ArgumentsDelta | CallEnd


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, unless the call was cut short


@dataclass(frozen=True)
class AssistantTurn:
    text: str
    reasoning: str
    calls: list[ToolCall]

    @classmethod
    def from_events(cls, events: Iterable[ReplyEvent]) -> "AssistantTurn":
        texts, thoughts, calls = [], [], list[tuple[CallStart, list[str]]]()
        for event in events:
            match event:
                case TextDelta(text):
                    texts.append(text)
                case ReasoningDelta(text):
                    thoughts.append(text)
                case CallStart():
                    calls.append((event, []))
                case ArgumentsDelta(text):
                    calls[-1][1].append(text)
        whole = [ToolCall(start.id, start.name, "".join(parts)) for start, parts in calls]
        return cls("".join(texts), "".join(thoughts), whole)

    def as_message(self) -> dict[str, Any]:
        """The turn as a message of the next request, under each key that templates read."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message |= dict.fromkeys(REASONING_KEYS, self.reasoning)
        if self.calls:
            message["tool_calls"] = list(map(_for_template, self.calls))
        return message


REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def _for_template(call: ToolCall) -> dict[str, Any]:
    function: dict[str, Any] = {"name": call.name, "arguments": {}}
    with suppress(ValueError):
        function["arguments"] = json.loads(call.arguments)
    return {"id": call.id, "type": "function", "function": function}


class EventWriter:
    """Collects a parser's findings. White space around a thought or a call is layout, not text."""

    def __init__(self, max_calls: int | None) -> None:
        self._events: list[ReplyEvent] = []
        self._held_space: list[str] = []
        self._is_after_border = False
        self._calls, self._max_calls = 0, max_calls

    def take(self) -> list[ReplyEvent]:
        """The events since the last call, with each run of one kind of delta joined."""
        events: list[ReplyEvent] = []
        for kind, run in groupby(self._events, type):
            if kind in (TextDelta, ReasoningDelta, ArgumentsDelta):
                events.append(kind("".join(vars(event)["text"] for event in run)))
            else:
                events += run
        self._events = []
        return events

    def text(self, text: str) -> None:
        if text := self._without_last_space(text):
            self._events.append(TextDelta(text))

    def reasoning(self, text: str) -> None:
        if text := self._without_last_space(text):
            self._events.append(ReasoningDelta(text))

    def border(self) -> None:
        """A thought or a call begins or ends here."""
        self._held_space, self._is_after_border = [], True

    def start_call(self, name: str) -> None:
        self.border()
        self._calls += 1
        self._add_to_call(CallStart(name))

    def arguments(self, text: str) -> None:
        self._add_to_call(ArgumentsDelta(text))

    def end_call(self) -> None:
        self._add_to_call(CallEnd())

    def end_text(self) -> None:
        if self._held_space:
            self._events.append(TextDelta("".join(self._held_space)))
            self._held_space = []

    def _add_to_call(self, event: ReplyEvent) -> None:
        if self._calls <= (self._max_calls or self._calls):
            self._events.append(event)

    def _without_last_space(self, text: str) -> str:
        """Holds white space back, until it is known whether a border follows."""
        text = text.lstrip() if self._is_after_border else text
        kept, shown = text.rstrip(), ""
        if kept:
            shown = "".join(self._held_space) + kept
            self._held_space, self._is_after_border = [], False
        if space := text[len(kept) :]:
            self._held_space.append(space)
        return shown
