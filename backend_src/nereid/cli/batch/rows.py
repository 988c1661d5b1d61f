"""Reads a file of prompts. A row that is wrong keeps its place, and says why."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from nereid.declared import build, fields_of
from nereid.errors import InvalidRequest, NereidError
from nereid.options import Options, PromptOptions
from nereid.text.prompts import check_messages
from nereid_client import Prompt
from nereid_client.images import take_images

OPTION_FIELDS = [
    field for field in fields_of(PromptOptions) + fields_of(Options) if field.name != "draft_logits"
]
OPTION_NAMES = [field.name for field in OPTION_FIELDS]
KEYS = {"id", "prompt", "messages", "system", "raw", *OPTION_NAMES}
_UNDECODED = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class PromptRow:
    number: int  # counted from 1, without blank lines
    line: int
    values: dict[str, Any]
    fault: str = ""

    def request(self, defaults: dict[str, Any]) -> tuple[Prompt, dict[str, Any]]:
        if self.fault:
            raise InvalidRequest(self.fault)
        values = defaults | self.values
        return _prompt(values), checked_options(values)


class PromptFile:
    def __init__(self, arguments: argparse.Namespace) -> None:
        name, self._encoding = arguments.input, arguments.encoding or "UTF-8"
        self.name = "standard input" if name == "-" else name
        self._lines = self._read(sys.stdin.fileno() if name == "-" else name)
        if not self._lines:
            raise NereidError(f"{self.name} has no prompts")
        first = self._lines[0][1]
        if first.count("\0") > 1:
            raise NereidError(f"{self.name} is not {self._encoding} text; try --encoding utf-16")
        looks_like_json = Path(name).suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(
            r'(\[\s*)?\{\s*"', first
        )
        self._is_json = (arguments.input_format or ("jsonl" if looks_like_json else "")) == "jsonl"
        if self._is_json and (first in ("[", "{") or (first[0] == "[" and len(self) == 1)):
            raise NereidError(
                f"{self.name} is one JSON document, not an object on each line; `jq -c` converts it"
            )

    def __len__(self) -> int:
        return len(self._lines)

    def __iter__(self) -> Iterator[PromptRow]:
        for number, (line, text) in enumerate(self._lines, 1):
            try:
                yield PromptRow(number, line, self._values(text))
            except InvalidRequest as error:
                yield PromptRow(
                    number, line, {"unreadable": _UNDECODED.sub("\ufffd", text)}, str(error)
                )

    def _read(self, source: str | int) -> list[tuple[int, str]]:
        try:
            with open(source, encoding=self._encoding, errors="surrogateescape") as file:  # noqa: PTH123
                # Any line may have a BOM, in files that were joined.
                lines = (line.lstrip("\ufeff").strip() for line in file)
                return [(number, line) for number, line in enumerate(lines, 1) if line]
        except (OSError, LookupError, UnicodeError) as cause:
            reason = getattr(cause, "strerror", cause)
            raise NereidError(f"cannot read {self.name}: {reason}") from None

    def _values(self, text: str) -> dict[str, Any]:
        if _UNDECODED.search(text):
            raise InvalidRequest(f"it has a NUL, or is not {self._encoding} text; see --encoding")
        try:
            value = msgspec.json.decode(text) if self._is_json else text
        except (msgspec.DecodeError, RecursionError) as cause:
            raise InvalidRequest(f"expected a JSON object: {cause}") from None
        if isinstance(value, str):
            return {"prompt": value}
        if not isinstance(value, dict):
            raise InvalidRequest('expected a JSON object with "prompt" or "messages"')
        # A table's export has a null for each empty cell.
        return {key: item for key, item in value.items() if item is not None}


def as_prompt(text: str, system: str | None, raw: bool) -> Prompt:
    return text if raw else _with_system([{"role": "user", "content": text}], system)


def checked_options(values: dict[str, Any]) -> dict[str, Any]:
    given = {name: values[name] for name in OPTION_NAMES if name in values}
    for name in ("guided_decoding_guide", "chat_template_kwargs"):
        if isinstance(given.get(name), dict):
            given[name] = json.dumps(given[name])
    checked: dict[str, Any] = {}
    for struct in (PromptOptions, Options):
        own = {name: given[name] for name in struct.__struct_fields__ if name in given}
        built = build(struct, own, InvalidRequest)
        checked |= {name: getattr(built, name) for name in own}
    return checked


def _without_images(messages: Any) -> Any:
    try:
        return take_images(messages, None)[0]
    except TypeError as cause:
        raise InvalidRequest(f"messages: {cause}") from None


def _prompt(values: dict[str, Any]) -> Prompt:
    system, raw = values.get("system", ""), values.get("raw", False)
    for name, value, kind in [("system", system, str), ("raw", raw, bool)]:
        if not isinstance(value, kind):
            raise InvalidRequest(f"{name}: expected {kind.__name__}")
    if ("prompt" in values) == ("messages" in values):
        raise InvalidRequest('expected exactly one of "prompt" and "messages"')
    if "messages" in values:
        if not check_messages(_without_images(messages := values["messages"])):
            raise InvalidRequest("messages: expected at least 1 message")
        return _with_system(messages, system)
    if not (isinstance(values["prompt"], str) and values["prompt"]):
        raise InvalidRequest("prompt: expected text that is not empty")
    if raw and system:
        raise InvalidRequest("system: it needs the chat template, which raw turns off")
    return as_prompt(values["prompt"], system, raw)


def _with_system(messages: list[dict[str, Any]], system: str | None) -> Prompt:
    is_needed = system and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}, *messages] if is_needed else messages
