"""Calls that write each argument between tags, with no quotes to tell a string from a number."""

from collections.abc import Mapping
from typing import NamedTuple

from nereid_client.parsing.argument_types import Schema, as_json, from_text, types_of
from nereid_client.parsing.call_reader import CallReader
from nereid_client.parsing.events import EventWriter
from nereid_client.parsing.scanner import Reading, Scanner, Sink


class Tags(NamedTuple):
    """A call is these in order, with the three around an argument once for each."""

    opener: str
    before_name: str
    after_name: str
    before_key: str
    before_value: str
    after_value: str
    after_arguments: str
    closer: str


GLM = Tags(
    *("<tool_call>", "", "\n"),
    *("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    *("</tool_call>", ""),
)
TAGS = {
    "qwen_xml": Tags(
        *("<tool_call>", "\n<function=", ">\n"),
        *("<parameter=", ">\n", "\n</parameter>\n"),
        *("</function>", "\n</tool_call>"),
    ),
    "glm": GLM,
    "glm_compact": Tags(*(tag.replace("\n", "") for tag in GLM)),
    "atem": Tags(
        *("<atem:function_calls>", '\n<atem:invoke name="', '">\n'),
        *('<atem:parameter name="', '">', "</atem:parameter>\n"),
        *("</atem:invoke>", "\n</atem:function_calls>"),
    ),
}


class TaggedCalls(CallReader):
    """Reads tagged calls. White space between tags is ignored, and that within a value is kept."""

    def __init__(
        self, scanner: Scanner, events: EventWriter, tools: Mapping[str, Schema], tags: Tags
    ) -> None:
        super().__init__(scanner, events, tools)
        self.openers, self.other_marks, self._tags = (tags.opener,), tags, tags
        self._call_ends = tuple(filter(None, (tags.after_arguments, tags.closer.strip())))

    def read(self) -> Reading[None]:
        scanner, tags = self.scanner, self._tags
        yield from scanner.take(tags.opener)
        while (yield from self._take_tags(tags.before_name)):
            yield from scanner.take_space()
            name, _ = yield from scanner.read_until("<", ">", '"', " ", "\n")
            if name not in self.tools or not (yield from self._take_tags(tags.after_name)):
                return
            self.start_call(name)
            yield from self._read_arguments(self.tools[name])
            if (yield from self._take_tags(tags.closer)):
                return
            scanner.record()

    def _read_arguments(self, schema: Schema) -> Reading[None]:
        scanner, tags, separator = self.scanner, self._tags, ""
        self.events.arguments("{")
        while True:
            _, mark = yield from scanner.read_until(tags.before_key, *self._call_ends)
            if mark != tags.before_key:
                break
            scanner.advance(len(mark))
            key, _ = yield from scanner.read_until(tags.before_value.partition("\n")[0])
            if not (yield from self._take_tags(tags.before_value)):
                continue
            self.events.arguments(f"{separator}{as_json(key.strip())}: ")
            separator = ", "
            yield from self._read_value(types_of(key.strip(), schema))
        if mark:
            yield from scanner.take(tags.after_arguments)
            self.events.arguments("}")
            self.events.end_call()

    def _read_value(self, types: set[str]) -> Reading[None]:
        write, pieces = self.events.arguments, list[str]()
        if self._tags.before_value.endswith("\n"):
            yield from self.scanner.take("\n")
        if types == {"string"}:  # which may be a whole file, and so is streamed
            write('"')
            if (yield from self._pass_value(lambda text: write(as_json(text)[1:-1]))):
                write('"')
        elif (yield from self._pass_value(pieces.append)):
            write(as_json(from_text("".join(pieces), types)))

    def _pass_value(self, sink: Sink) -> Reading[bool]:
        """Gives `sink` a value's text, and returns whether the value was closed.

        A closing tag that no other tag follows is part of the text.
        """
        scanner, tags = self.scanner, self._tags
        closers = tags.after_value.rstrip(), tags.after_value.strip()
        while closer := (yield from scanner.pass_until(closers, sink)):
            taken = scanner.advance(len(closer)) + (yield from scanner.take_space())
            if (yield from scanner.peek(tags.before_key, *self._call_ends)):
                return True
            if (yield from scanner.peek(closers[1])) and taken.endswith(closers[0][0]):
                taken = taken[:-1]  # that line break belongs to the tag that follows
            sink(taken)
        return False

    def _take_tags(self, tags: str) -> Reading[bool]:
        for tag in filter(None, tags.split("\n")):
            yield from self.scanner.take_space()
            if not (yield from self.scanner.take(tag)):
                return False
        return True
