"""The conversation that a request of any API becomes. Each API's routes only translate to it."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nereid.gateway.tools.selection import ToolSelection
from nereid_client import ToolCall

Role = Literal["system", "user", "assistant", "tool"]


class ImagePart(NamedTuple):
    url: str  # a data: URL if the request holds the image itself
    path: str  # its place in the request's JSON, for errors
    data: bytes = b""  # what Triton gets, once `ImageLoader` has run


Part = str | ImagePart


@dataclass
class Turn:
    role: Role
    parts: list[Part] = field(default_factory=list)
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""  # of the call that a tool's turn answers
    name: str = ""


class Thinking(NamedTuple):
    """What a request asks of the model's reasoning. None leaves it to the model."""

    is_on: bool | None = None
    effort: str | None = None
    budget: int | None = None  # in tokens


@dataclass
class Conversation:
    turns: list[Turn]
    tools: ToolSelection = field(default_factory=ToolSelection)
    thinking: Thinking = field(default_factory=Thinking)
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template

    @property
    def continues_last_turn(self) -> bool:
        return bool(self.variables.get("continue_final_message"))
