"""Calls whose arguments are JSON.

    Hermes, Qwen 3  <tool_call>{"name": "f", "arguments": {...}}</tool_call>
    Llama 3         {"name": "f", "parameters": {...}}, maybe after <|python_tag|>
    Mistral         [TOOL_CALLS][{"name": "f", "arguments": {...}}] or [TOOL_CALLS]f[ARGS]{...}

One reader takes all three, because fine-tuned models mix them. DeepSeek's form has its own.
"""

import json
import re

from nereid_client.parsing.argument_types import as_json
from nereid_client.parsing.call_reader import CallReader
from nereid_client.parsing.scanner import Reading

# An opening that gives the name before the arguments, which can then be streamed as they come.
JSON_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
MISTRAL_HEAD = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?")

DEEPSEEK_CALLS, DEEPSEEK_CALL, DEEPSEEK_SEPARATOR, DEEPSEEK_CALL_END, DEEPSEEK_CALLS_END = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
# V3 and R1 write the first, and V3.1 the second.
DEEPSEEK_HEAD = re.compile(
    rf"function{DEEPSEEK_SEPARATOR}([\w.-]+)\s*```(?:json)?|([\w.-]+){DEEPSEEK_SEPARATOR}"
)


class JsonCalls(CallReader):
    openers = ("<tool_call>", "<|python_tag|>", "[TOOL_CALLS]")
    other_marks = ("</tool_call>", "[CALL_ID]", "[ARGS]")

    def read(self) -> Reading[None]:
        """Reads the calls after a mark or, at the start of a reply, calls that have none."""
        scanner = self.scanner
        if (yield from scanner.take(*self.openers)) == "[TOOL_CALLS]":
            yield from scanner.take_space()
            if not (yield from scanner.peek("[", "{")):
                yield from self._read_named_call()
                return
        yield from scanner.take_space()
        if (yield from scanner.peek("[", "[TOOL_CALLS]")) == "[":
            scanner.advance(1)
            yield from scanner.take_space()
        while (yield from scanner.peek("{")) and (yield from self._read_object()):
            yield from scanner.take_space()
            while (yield from scanner.take(",", ";", "]", "</tool_call>")):
                yield from scanner.take_space()
            scanner.record()

    def _read_named_call(self) -> Reading[None]:
        head, _ = yield from self.scanner.read_until("{", " ", "\n", *self.openers)
        if (found := MISTRAL_HEAD.fullmatch(head)) and found[1] in self.tools:
            yield from self.scanner.take_space()
            if (yield from self.scanner.peek("{")):
                yield from self.stream_json_call(found[1])

    def _read_object(self) -> Reading[bool]:
        """Reads a JSON object, and returns whether it was a call."""
        pieces: list[str] = []
        depth = yield from self.follow_json(pieces.append, 0, (0, 2))
        if (head := JSON_HEAD.fullmatch("".join(pieces))) and head[1] in self.tools:
            self.start_call(head[1])
            self.events.arguments("{")
            if (yield from self.follow_json(self.events.arguments, 1, (0,))) == 0:
                self.events.end_call()
                yield from self.follow_json(lambda _: None, 1, (0,))
            return True
        if depth:
            depth = yield from self.follow_json(pieces.append, depth, (0,))
        return depth == 0 and self._take_whole_call("".join(pieces))

    def _take_whole_call(self, text: str) -> bool:
        """Parses a call that cannot stream: its name is last, or its arguments text or absent."""
        try:
            call = json.loads(text)
            arguments = call.get("arguments", call.get("parameters")) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            written = as_json(arguments)
        except (ValueError, RecursionError):
            return False
        name = call.get("name")
        if is_call := isinstance(name, str) and name in self.tools and isinstance(arguments, dict):
            self.add_whole_call(name, written)
        return is_call


class DeepSeekCalls(CallReader):
    openers = (DEEPSEEK_CALLS, DEEPSEEK_CALL)
    other_marks = (DEEPSEEK_SEPARATOR, DEEPSEEK_CALL_END, DEEPSEEK_CALLS_END)

    def read(self) -> Reading[None]:
        scanner = self.scanner
        yield from scanner.take(DEEPSEEK_CALLS)
        yield from scanner.take_space()
        if not (yield from scanner.take(DEEPSEEK_CALL)):
            return
        head, mark = yield from scanner.read_until("{", DEEPSEEK_CALL_END)
        found = DEEPSEEK_HEAD.fullmatch(head.strip())
        if mark == "{" and found and (name := found[1] or found[2]) in self.tools:
            yield from self.stream_json_call(name)
            for closer in ("```", DEEPSEEK_CALL_END, DEEPSEEK_CALLS_END):
                yield from scanner.take_space()
                yield from scanner.take(closer)
