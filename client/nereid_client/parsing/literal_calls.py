"""Calls whose arguments are literals of another language than JSON. Each is parsed when whole.

Gemma 4  <|tool_call>call:f{port:<|"|>Brest<|"|>,days:3}<tool_call|>
LFM2     <|tool_call_start|>[f(port='Brest', days=3), g()]<|tool_call_end|>
"""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from nereid_client.parsing.argument_types import PYTHON_CONSTANTS
from nereid_client.parsing.call_reader import CallReader
from nereid_client.parsing.scanner import Reading

GEMMA_OPENER, GEMMA_QUOTE, GEMMA_CLOSER = "<|tool_call>", '<|"|>', "<tool_call|>"
PYTHON_OPENER, PYTHON_CLOSER = "<|tool_call_start|>", "<|tool_call_end|>"

_MALFORMED = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_GEMMA_WORD = re.compile(r"([^][{},:]+)(:?)")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
# A tool or a parameter may be named `get-tide` or `from`, which Python would not parse.
_PYTHON_NAME_OR_STRING = re.compile(
    r"""(?P<name>[\w.$-]++)(?P<sign>\s*+[(=])?|'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?""", re.S
)
# With no escapes, a string ends at the quote that another argument, a call or the end follows.
_UNESCAPED_NAME_OR_STRING = re.compile(
    r"(?<==)'(?P<text>.*?)(?:'(?=, [\w.$-]+=|\)(?:, [\w.-]+\(|\]\Z))|\Z)|"
    + _PYTHON_NAME_OR_STRING.pattern,
    re.S,
)


class GemmaCalls(CallReader):
    openers = (GEMMA_OPENER,)
    other_marks = (GEMMA_QUOTE, GEMMA_CLOSER)

    def read(self) -> Reading[None]:
        scanner = self.scanner
        yield from scanner.take(GEMMA_OPENER)
        if not (yield from scanner.take("call:")):
            return
        name, mark = yield from scanner.read_until("{", GEMMA_CLOSER, GEMMA_OPENER)
        pieces = []
        while name in self.tools and mark in ("{", GEMMA_QUOTE):
            bare, mark = yield from scanner.read_until(GEMMA_QUOTE, GEMMA_CLOSER)
            pieces.append(_GEMMA_WORD.sub(_as_json_word, bare))
            if scanner.advance(len(mark)) == GEMMA_QUOTE:
                text, mark = yield from scanner.read_until(GEMMA_QUOTE)
                scanner.advance(len(mark))
                pieces.append(json.dumps(text))
        with suppress(*_MALFORMED):
            if mark == GEMMA_CLOSER:
                self.add_whole_call(name, self.typed_json(name, json.loads("".join(pieces))))


def _as_json_word(found: re.Match[str]) -> str:
    word = found[1].strip()
    return f"{json.dumps(word)}:" if word and found[2] else PYTHON_CONSTANTS.get(word, found[0])


class PythonCalls(CallReader):
    openers = (PYTHON_OPENER,)
    other_marks = (PYTHON_CLOSER,)
    _tokens = _PYTHON_NAME_OR_STRING

    def read(self) -> Reading[None]:
        yield from self.scanner.take(PYTHON_OPENER)
        source, mark = yield from self.scanner.read_until(PYTHON_CLOSER)
        self.scanner.advance(len(mark))
        with suppress(*_MALFORMED):
            for name, arguments in self._calls_in(source.strip()):
                self.add_whole_call(name, arguments)

    def _calls_in(self, source: str) -> list[tuple[str, str]]:
        names: dict[str, str] = {}

        def as_python(found: re.Match[str]) -> str:
            if (text := found.groupdict().get("text")) is not None:
                return repr(text)
            if found["sign"]:
                names[alias := f"_{len(names)}"] = found["name"]
                return alias + found["sign"]
            if found["name"] in _JSON_CONSTANTS:
                return repr(_JSON_CONSTANTS[found["name"]])
            if found[0].startswith('"'):
                with suppress(ValueError):  # JSON's escapes differ, as for a surrogate pair
                    return repr(json.loads(found[0]))
            return found[0].replace("\n", "\\n").replace("\r", "\\r")

        with warnings.catch_warnings(action="ignore"):  # one would quote the reply in the log
            tree = ast.parse(self._tokens.sub(as_python, source), mode="eval").body
        nodes = tree.elts if isinstance(tree, ast.List) else [tree]
        return [self._call(node, names) for node in nodes]

    def _call(self, node: Any, names: dict[str, str]) -> tuple[str, str]:
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            raise ValueError("not a call")
        name = names.get(node.func.id, "")
        if name not in self.tools or node.args or not all(x.arg in names for x in node.keywords):
            raise ValueError("not a call of an offered tool by keywords")
        arguments = {names[str(x.arg)]: ast.literal_eval(x.value) for x in node.keywords}
        return name, self.typed_json(name, arguments)


class UnescapedPythonCalls(PythonCalls):
    """For templates that put an argument between single quotes just as it is."""

    _tokens = _UNESCAPED_NAME_OR_STRING
