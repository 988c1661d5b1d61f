"""What a request takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

Message = Mapping[str, Any]
Prompt = str | Sequence[Message]


class Options(TypedDict, total=False):
    """The server's input tensors of the same names, and `timeout` in seconds. None is unset."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    stop_words: Sequence[str] | None
    end_id: int | None
    ignore_eos: bool | None
    return_log_probs: bool | None
    exclude_input_in_output: bool | None
    truncate: int | None
    timeout: float | None


@dataclass(frozen=True)
class Completion:
    """A whole reply or, from `stream`, the part of one that is new."""

    text: str
    token_ids: list[int]
    finish_reason: str  # length, eos or stop; empty until the end
    prompt_tokens: int
    cached_tokens: int
    log_probs: list[float] = field(default_factory=list)
