"""The base of each form's reader of tool calls."""

from collections.abc import Mapping
from typing import Any

from nereid_client.parsing.argument_types import Schema, as_json, retyped, types_of
from nereid_client.parsing.events import EventWriter
from nereid_client.parsing.scanner import Reading, Scanner, Sink

_JSON_MARKS = ('"', "{", "}", "<", "[TOOL_CALLS]")
_STRING_MARKS = ('"', '\\"', "\\\\", "\\\n")
_ESCAPES = {code: as_json(chr(code))[1:-1] for code in range(32)}


class CallReader:
    """Reads the calls that follow an opening mark.

    The scanner records from that mark on. If `read` returns without having started a call, what
    was recorded is passed on as text.
    """

    openers: tuple[str, ...] = ()
    other_marks: tuple[str, ...] = ()  # which it looks for within or after a call

    def __init__(self, scanner: Scanner, events: EventWriter, tools: Mapping[str, Schema]) -> None:
        self.scanner, self.events, self.tools = scanner, events, tools

    def read(self) -> Reading[None]:
        raise NotImplementedError

    def start_call(self, name: str) -> None:
        self.scanner.stop_recording()
        self.events.start_call(name)

    def add_whole_call(self, name: str, arguments: str) -> None:
        self.start_call(name)
        self.events.arguments(arguments)
        self.events.end_call()

    def typed_json(self, name: str, arguments: dict[str, Any]) -> str:
        schema = self.tools[name]
        return as_json({key: retyped(x, types_of(key, schema)) for key, x in arguments.items()})

    def stream_json_call(self, name: str) -> Reading[None]:
        """Passes on a call whose arguments are the JSON object that comes next."""
        self.start_call(name)
        if (yield from self.follow_json(self.events.arguments, 0, (0,))) == 0:
            self.events.end_call()

    def follow_json(self, sink: Sink, depth: int, ends: tuple[int, ...]) -> Reading[int | None]:
        """Passes JSON on until a brace takes the depth to one of `ends`, which it returns.

        None means that the reply ended first, or went on with a mark that JSON cannot hold.
        """
        scanner = self.scanner
        while (mark := (yield from scanner.pass_until(_JSON_MARKS, sink))) in ('"', "{", "}"):
            sink(scanner.advance(1))
            if mark == '"':
                yield from self._follow_string(sink)
            elif (depth := depth + (1 if mark == "{" else -1)) in ends:
                return depth
        return None

    def _follow_string(self, sink: Sink) -> Reading[None]:
        """Escapes line breaks and tabs, which models write as they are in a file's text."""

        def escaped(text: str) -> None:
            sink(text.translate(_ESCAPES))

        while mark := (yield from self.scanner.pass_until(_STRING_MARKS, escaped)):
            sink(self.scanner.advance(len(mark)))
            if mark == '"':
                return
