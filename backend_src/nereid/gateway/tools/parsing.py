"""Finds tool calls in a reply as it grows. However the text is cut up, the result is the same.

    Hermes, Qwen    <tool_call>{"name": "f", "arguments": {...}}</tool_call>
    Llama 3         {"name": "f", "parameters": {...}}, maybe after <|python_tag|>
    Mistral         [TOOL_CALLS][{"name": "f", "arguments": {...}}] or [TOOL_CALLS]f[ARGS]{...}

A call follows one of those marks or another call, or starts the reply. What is not a call of an
offered tool stays text.
"""

import json
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

OPENERS = ("<tool_call>", "<|python_tag|>", "[TOOL_CALLS]")
MARKS = (*OPENERS, "</tool_call>")
ALL_MARKS = (*MARKS, "[CALL_ID]", "[ARGS]")
OPENER = re.compile("|".join(map(re.escape, OPENERS)))
SEPARATORS = re.compile("(?:" + "|".join(map(re.escape, MARKS)) + r"|[\s,;\[\]])*+")
# Openings that give the name before the arguments, which can then be streamed as they come.
JSON_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
NAMED_HEAD = re.compile(r"(?<=\[TOOL_CALLS\])([\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?(?=\{)")
UNFINISHED_NAMED_HEAD = re.compile(r"(?<=\[TOOL_CALLS\])[\w.\[\]-]{0,200}\Z")


class ToolCallStart(NamedTuple):
    name: str


class ArgumentsDelta(NamedTuple):
    """More of the JSON text of the latest call's arguments."""

    text: str


ParsedPiece = str | ToolCallStart | ArgumentsDelta


class BracketMatcher:
    """Follows JSON to where its brackets close."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._is_quoted, self._is_escaped = depth, False, False

    def end_in(self, text: str, start: int = 0) -> int | None:
        for at in range(start, len(text)):
            letter = text[at]
            if self._is_escaped:
                self._is_escaped = False
            elif self._is_quoted:
                self._is_quoted, self._is_escaped = letter != '"', letter == "\\"
            elif letter == '"':
                self._is_quoted = True
            elif letter in "{[]}":
                self._depth += 1 if letter in "{[" else -1
                if not self._depth:
                    return at + 1
        return None


class ToolCallParser:
    """A state machine that splits streamed text into content and tool calls.

    Each state is a method that takes what it can of the unread text, and returns whether to go on.
    """

    def __init__(self, names: Collection[str], max_calls: int | None) -> None:
        self._names, self._max_calls = names, max_calls
        self._unread, self._is_last = "", False
        self._pieces: list[ParsedPiece] = []
        self.has_closed_call = False  # whether the last call that was passed on is whole
        self._calls, self._follows_call, self._is_wrapped = 0, False, False
        self._state: Callable[[], bool]
        self._scanned: int  # how much of the unread text the brackets have followed
        self._enter(self._before_call)

    def feed(self, text: str, is_last: bool) -> list[ParsedPiece]:
        self._unread += text
        self._is_last, self._pieces = is_last, []
        while self._unread and self._state():
            pass
        return self._pieces

    def _in_text(self) -> bool:
        found = OPENER.search(self._unread)
        end = found.start() if found else _start_of_unfinished(self._unread, OPENERS)
        end = len(self._unread[:end].rstrip())  # white space before a call is not content
        self._emit_text(len(self._unread) if self._is_last and not found else end)
        if found:
            self._enter(self._before_call)
        return bool(found)

    def _before_call(self) -> bool:
        unread = self._unread
        separators = SEPARATORS.match(unread)
        start = separators.end() if separators else 0
        head = JSON_HEAD.match(unread, start) or NAMED_HEAD.match(unread, start)
        if head and head[1] in self._names:
            self._is_wrapped = head.re is JSON_HEAD
            self._begin_call(head[1], head.end())
            self._enter(self._in_arguments)
            return True
        if unread.startswith("{", start):
            end = self._brackets.end_in(unread, max(start, self._scanned))
            self._scanned, is_undecided = len(unread), end is None
            if end and self._take_whole_call(start, end):
                return True
        else:
            is_undecided = start >= _start_of_unfinished(unread, MARKS) or bool(
                UNFINISHED_NAMED_HEAD.match(unread, start)
            )
        if is_undecided and not self._is_last:
            return False
        if self._follows_call:
            self._take(start)
        else:
            self._emit_text(start)
        self._follows_call = False
        self._enter(self._in_text)
        return True

    def _in_arguments(self) -> bool:
        end = self._brackets.end_in(self._unread)
        self._add_to_call(ArgumentsDelta(self._take(end or len(self._unread))), closes=bool(end))
        if end and self._is_wrapped:
            self._enter(self._after_arguments, depth=1)
        elif end:
            self._enter(self._before_call)
        return True

    def _after_arguments(self) -> bool:
        end = self._brackets.end_in(self._unread)
        self._take(end or len(self._unread))
        if end:
            self._enter(self._before_call)
        return True

    def _take_whole_call(self, start: int, end: int) -> bool:
        """Parses a call that cannot stream: its name is last, or its arguments text or absent."""
        try:
            call = json.loads(self._unread[start:end])
            arguments = call.get("arguments", call.get("parameters")) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            return False
        name = call.get("name")
        if not (isinstance(name, str) and name in self._names and isinstance(arguments, dict)):
            return False
        self._begin_call(name, end)
        self._add_to_call(ArgumentsDelta(json.dumps(arguments)), closes=True)
        self._enter(self._before_call)
        return True

    def _enter(self, state: Callable[[], bool], depth: int = 0) -> None:
        self._state, self._brackets, self._scanned = state, BracketMatcher(depth), 0

    def _begin_call(self, name: str, head_length: int) -> None:
        self._take(head_length)
        self._calls, self._follows_call = self._calls + 1, True
        self._add_to_call(ToolCallStart(name))

    def _add_to_call(self, piece: ToolCallStart | ArgumentsDelta, closes: bool = False) -> None:
        if self._calls <= (self._max_calls or self._calls):
            self._pieces.append(piece)
            self.has_closed_call = closes

    def _emit_text(self, length: int) -> None:
        if length:
            self._pieces.append(self._take(length))

    def _take(self, length: int) -> str:
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken


def _start_of_unfinished(text: str, marks: tuple[str, ...]) -> int:
    """Where the text ends in the beginning of a mark, or else its length."""
    for at in range(max(0, len(text) - max(map(len, marks))), len(text)):
        if any(mark.startswith(text[at:]) and mark != text[at:] for mark in marks):
            return at
    return len(text)
