"""The many fields by which clients of other servers ask for reasoning in a chat completion."""

from typing import Annotated, Literal

from msgspec import Meta

from nereid.gateway.bodies import StrictBody
from nereid.gateway.conversation import Thinking

Budget = Annotated[int, Meta(ge=0, le=2**31 - 1)]


class ThinkingObject(StrictBody):
    """Anthropic's `thinking` field, which other APIs have adopted."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Budget | None = None
    display: str | None = None  # a thought is always shown whole

    def as_thinking(self) -> Thinking:
        return Thinking(self.type != "disabled", budget=self.budget_tokens)


class ReasoningObject(StrictBody):
    """The `reasoning` field of the Responses API, with OpenRouter's further fields."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None
    summary: str | None = None  # a thought is given whole, and never summarized
    generate_summary: str | None = None
    context: Literal["auto"] | None = None

    def as_thinking(self) -> Thinking:
        return Thinking(self.enabled, self.effort, self.max_tokens)


ThinkingField = Thinking | ThinkingObject | ReasoningObject | bool | None


def merged(*given: ThinkingField) -> Thinking:
    """Combines a request's fields about reasoning. For each value, the first that sets it wins."""
    candidates = zip(*map(_as_thinking, given), strict=True)
    return Thinking._make(next((x for x in each if x is not None), None) for each in candidates)


def _as_thinking(given: ThinkingField) -> Thinking:
    if isinstance(given, ThinkingObject | ReasoningObject):
        return given.as_thinking()
    return given if isinstance(given, Thinking) else Thinking(is_on=given)
