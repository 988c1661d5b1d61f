"""Which tools a reply may call, and the grammar that makes it call one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import read_as
from nereid.gateway.model import guide
from nereid.text.schemas import enforceable

MAX_TOOLS = 128
MAX_SCHEMA_CHARACTERS = 1 << 16  # no guide may be longer
MAX_FORCED_CALLS = 16  # a weak model would go on calling
# A forced call has fixed spacing, because a model may write free whitespace for ever.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Function(Struct):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,128}\Z")]
    parameters: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None  # TGI's older name for it

    def __post_init__(self) -> None:
        if self.parameters and self.arguments:
            raise ValueError("give `parameters` or `arguments`, not both")
        self.parameters = self.parameters or self.arguments


class Tool(Struct):
    function: Function
    type: Literal["function"] | None = None


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


@dataclass(frozen=True)
class ToolSelection:
    """A request's `tools`, narrowed by its `tool_choice` and `parallel_tool_calls`."""

    tools: list[Function]
    is_forced: bool
    max_calls: int | None

    @classmethod
    def from_request(
        cls, tools: Sequence[Tool], choice: str | dict[str, Any], is_parallel: bool
    ) -> "ToolSelection":
        by_name = {tool.function.name: tool.function for tool in tools}
        if len(by_name) < len(tools):
            raise ApiError("tools: two have the same name")
        mode, names = choice, list(by_name)
        if isinstance(choice, dict):
            given = read_as(ToolChoice, choice, at="tool_choice.")
            if allowed := given.allowed_tools:
                mode, names = allowed.mode, [tool.function.name for tool in allowed.tools]
            elif given.function:
                mode, names, is_parallel = "required", [given.function.name], False
        if mode not in ("none", "auto", "required"):
            raise ApiError("tool_choice: expected none, auto, required, or a function by name")
        for name in names:
            if name not in by_name:
                raise ApiError(f"tool_choice: {name} is not among the tools")
        if mode == "required" and not names:
            raise ApiError("tool_choice: a call is required, but there are no tools")
        offered = [by_name[name] for name in dict.fromkeys(names) if mode != "none"]
        return cls(offered, mode == "required", None if is_parallel else 1)

    @property
    def names(self) -> set[str]:
        return {tool.name for tool in self.tools}

    def shown(self, sent: list[Any]) -> list[Any]:
        """The tools for the prompt, with all their keys in order, as the model reads the text."""
        return list(map(_with_parameters, sent)) if self.tools else []

    def options(self, is_guided: bool) -> dict[str, Any]:
        if self.is_forced:  # a response format is for the content, and there will be none
            return guide("ebnf_grammar", self._grammar())
        if self.tools and is_guided:
            raise ApiError(
                "response_format: it rules out any tool call; set tool_choice to none or required"
            )
        # Llama and Mistral open a call with a special token.
        return {"skip_special_tokens": False} if self.tools else {}

    def _grammar(self) -> str:
        """A grammar that forces a JSON list of calls, whatever the model's own form.

        Each tool's schema is a document of its own, so that $ref works.
        """
        more = f' (", " call){{0,{MAX_FORCED_CALLS - 1}}}' if self.max_calls is None else ""
        rules = [
            f'start: "[" call{more} "]"',
            "call: " + " | ".join(f"call{at}" for at in range(len(self.tools))),
        ]
        schemas = [_json(_schema(tool.parameters or {})) for tool in self.tools]
        if sum(map(len, schemas)) > MAX_SCHEMA_CHARACTERS:
            raise ApiError(
                f"tools: to be forced, schemas may have {MAX_SCHEMA_CHARACTERS} characters"
            )
        for at, tool in enumerate(self.tools):
            head = _json(f'{{"name": "{tool.name}", "arguments": ')
            rules.append(f'call{at}: {head} arguments{at} "}}"')
            rules.append(f"arguments{at}: %json {_json(enforceable(schemas[at]))}")
        return "\n".join(rules)


def _with_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    function = dict(tool["function"])
    if older := function.pop("arguments", None):
        function["parameters"] = older
    return tool | {"function": function}


def _schema(given: dict[str, Any]) -> dict[str, Any]:
    """Closes a plain schema to unlisted arguments, which a function could not take."""
    listed, required = given.get("properties", {}), given.get("required", [])
    is_plain = (
        given.keys() <= PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    )
    closed = (
        {"additionalProperties": False}
        if is_plain and all(str(x) in listed for x in required)
        else {}
    )
    return given | closed | {"type": "object", "x-guidance": LAYOUT}


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
