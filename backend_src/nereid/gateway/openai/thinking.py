"""The many fields by which clients of other servers ask for reasoning in a chat completion."""

from typing import Annotated, Literal

from msgspec import Meta

from nereid.gateway.bodies import StrictBody
from nereid.gateway.conversation import Thinking

Budget = Annotated[int, Meta(ge=0, le=2**31 - 1)]


class ThinkingObject(StrictBody):
    """Anthropic's, which other makers have taken up."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Budget | None = None
    display: str | None = None  # a thought is always shown whole

    def as_thinking(self, effort: str | None = None) -> Thinking:
        return Thinking(self.type != "disabled", effort, self.budget_tokens)


class ReasoningObject(StrictBody):
    """That of the Responses API, with OpenRouter's further fields."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None
    summary: str | None = None  # a thought is given whole, and never summarized
    generate_summary: str | None = None
    context: Literal["auto"] | None = None

    def as_thinking(self) -> Thinking:
        return Thinking(self.enabled, self.effort, self.max_tokens)


def merged(*given: Thinking | ThinkingObject | ReasoningObject | bool | None) -> Thinking:
    """Takes each value from the first that has it."""
    wishes = [
        x.as_thinking() if isinstance(x, StrictBody) else x if isinstance(x, tuple) else Thinking(x)
        for x in given
    ]
    return Thinking._make(
        next((x for x in values if x is not None), None) for values in zip(*wishes, strict=True)
    )
