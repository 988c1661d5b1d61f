"""The parser of a whole reply: a thought, then text and calls."""

from collections.abc import Iterable, Mapping
from typing import Any

from nereid_client.parsing.argument_types import Schema
from nereid_client.parsing.call_reader import CallReader
from nereid_client.parsing.channels import CHANNEL_FORMS, CHANNEL_MARKS, read_messages
from nereid_client.parsing.events import AssistantTurn, EventWriter, ReplyEvent
from nereid_client.parsing.json_calls import DeepSeekCalls, JsonCalls
from nereid_client.parsing.literal_calls import GemmaCalls, PythonCalls, UnescapedPythonCalls
from nereid_client.parsing.scanner import Reading, Scanner
from nereid_client.parsing.tagged_calls import TAGS, TaggedCalls
from nereid_client.types import Completion, ModelCard

THINK = ("<think>", "</think>")
# The reader of each form of call. Tagged forms are in TAGS, and any other is read as JSON.
READERS: dict[str, type[CallReader]] = {
    "deepseek_v3": DeepSeekCalls,
    "deepseek_v3_1": DeepSeekCalls,
    "gemma": GemmaCalls,
    "harmony": CallReader,
    "python": PythonCalls,
    "python_unescaped": UnescapedPythonCalls,
}


class ReplyParser:
    """Splits one sequence of a reply into reasoning, text and calls of the given tools.

    `card` is from `describe`, and `tools` are in OpenAI's form. Ask for the reply with
    `skip_special_tokens=False`, because many models' marks are special tokens.

    With `inline_reasoning`, a `<think>` block stays in the text, and still holds no calls.
    `is_guided` says that a schema holds the text, in which a mark is then only text.
    `is_strict` says that a grammar holds the calls, so that one without its mark is no call.
    """

    def __init__(
        self,
        card: ModelCard,
        tools: Iterable[Mapping[str, Any]] = (),
        *,
        max_calls: int | None = None,
        inline_reasoning: bool = False,
        is_guided: bool = False,
        is_strict: bool = False,
    ) -> None:
        functions = [tool.get("function", tool) for tool in tools]
        schemas: dict[str, Schema] = {x["name"]: x.get("parameters") or {} for x in functions}
        chat_format = card.format_for(has_tools=bool(schemas))
        self._form, self._marks = chat_format.call_form, chat_format.thought_marks or THINK
        self._is_inline, self._is_guided = inline_reasoning, is_guided
        # Llama's calls have no mark, and other models leave theirs out at times.
        self._may_be_bare = self._form == "llama" or not (is_guided or is_strict)
        self._scanner, self._events = Scanner(), EventWriter(max_calls)
        parts = self._scanner, self._events, schemas
        self._calls = (
            TaggedCalls(*parts, TAGS[self._form])
            if self._form in TAGS
            else READERS.get(self._form, JsonCalls)(*parts)
        )
        self._reading: Reading[None] | None = None

    def feed(self, part: Completion) -> list[ReplyEvent]:
        """Takes the next part of a stream, and returns the events that it decides."""
        self._reading = self._reading or self._read(part.starts_in_thought)
        self._scanner.add(part.text, is_last=bool(part.finish_reason))
        next(self._reading, None)
        return self._events.take()

    def parse(self, reply: Completion) -> AssistantTurn:
        """Splits a whole reply, as `generate` returns it."""
        return AssistantTurn.from_events(self.feed(reply))

    def looks_for(self, token_name: str) -> bool:
        """Whether a special token is part of a mark. Others may be taken out of the text."""
        calls = self._calls
        marks = [*self._marks, *(calls.openers + calls.other_marks if calls.tools else ())]
        marks += CHANNEL_MARKS if self._form in CHANNEL_FORMS else ()
        return any(token_name in mark for mark in marks)

    def _read(self, starts_in_thought: bool) -> Reading[None]:
        if self._form in CHANNEL_FORMS:
            yield from read_messages(self._calls, starts_in_thought)
        else:
            yield from self._read_thought(starts_in_thought)
            yield from self._read_answer()
        self._events.end_text()

    def _read_thought(self, is_open: bool) -> Reading[None]:
        scanner, events, (opening, closing) = self._scanner, self._events, self._marks
        events.text((yield from scanner.take_space()))
        opened = yield from scanner.take(opening)
        if not (opened or is_open):
            return
        if self._is_inline:
            events.text(opened)
            closed = yield from scanner.pass_until((closing,), events.text)
            events.text(scanner.advance(len(closed)))
        else:
            events.border()
            scanner.advance(len((yield from scanner.pass_until((closing,), events.reasoning))))
            events.border()

    def _read_answer(self) -> Reading[None]:
        scanner, events, calls = self._scanner, self._events, self._calls
        openers = calls.openers if calls.tools else ()
        events.text((yield from scanner.take_space()))
        if openers and self._may_be_bare and isinstance(calls, JsonCalls):
            yield from self._read_calls()
        elif self._is_guided and not (yield from scanner.peek(*openers)):
            openers = ()
        while (yield from scanner.pass_until(openers, events.text)):
            yield from self._read_calls()

    def _read_calls(self) -> Reading[None]:
        self._scanner.record()
        yield from self._calls.read()
        self._events.text(self._scanner.stop_recording())
