"""Which tools a reply may call."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import read_as

MAX_TOOLS = 128


class FunctionDefinition(Struct):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,128}\Z")]
    parameters: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None  # TGI's older name for it
    strict: bool | None = None

    def __post_init__(self) -> None:
        if self.parameters and self.arguments:
            raise ValueError("give `parameters` or `arguments`, not both")
        self.parameters = self.parameters or self.arguments


class Tool(Struct):
    function: FunctionDefinition
    type: Literal["function"] | None = None


class ToolList(Struct):
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class ToolChoice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionDefinition | None = None
    allowed_tools: AllowedTools | None = None


@dataclass(frozen=True)
class ToolSelection:
    """A request's `tools`, narrowed by its `tool_choice` and `parallel_tool_calls`."""

    tools: list[FunctionDefinition] = field(default_factory=list)
    is_forced: bool = False
    max_calls: int | None = None
    # Every tool that was sent, for the prompt. Its keys keep their order, which the model sees.
    shown: list[Any] = field(default_factory=list)

    @classmethod
    def from_request(
        cls, sent: list[Any], choice: str | dict[str, Any], is_parallel: bool
    ) -> "ToolSelection":
        """Takes `tools` and `tool_choice` in the form of Chat Completions."""
        tools = read_as(ToolList, {"tools": sent}).tools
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
        shown = list(map(_with_parameters, sent)) if offered else []
        return cls(offered, mode == "required", None if is_parallel else 1, shown)

    @property
    def is_enforced(self) -> bool:
        """Whether a grammar must hold the reply's calls."""
        return self.is_forced or any(tool.strict for tool in self.tools)


def _with_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    function = dict(tool["function"])
    if older := function.pop("arguments", None):
        function["parameters"] = older
    return tool | {"function": function}
