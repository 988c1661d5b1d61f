"""What the engine reports."""

from typing import Literal

from msgspec import Struct, structs

from nereid.errors import NereidError

FinishReason = Literal["", "length", "eos", "stop"]


class Output(Struct, array_like=True):
    """A request's progress. It is the last if it has a finish reason or an error."""

    request_id: str
    ids: list[int] = []
    log_probs: list[float] = []
    held: int = 0  # bytes at the end of the reply so far that may not be shown
    cached_tokens: int = 0
    finish_reason: FinishReason = ""
    error: str = ""
    error_code: str = ""

    @classmethod
    def failure(cls, request_id: str, error: NereidError) -> "Output":
        return cls(request_id, error=str(error), error_code=error.code)

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)

    def absorb(self, later: "Output") -> None:
        self.ids += later.ids
        self.log_probs += later.log_probs
        self.held, self.cached_tokens = later.held, later.cached_tokens
        self.finish_reason = later.finish_reason


class Stats(Struct):
    """Names that end in _total count from the engine's start. The rest are current."""

    generated_tokens_total: int = 0
    cached_tokens_total: int = 0
    preemptions_total: int = 0
    requests_running: int = 0
    requests_waiting: int = 0
    kv_pages_used: int = 0
    kv_pages: int = 0

    def since(self, earlier: "Stats") -> "Stats":
        totals = [name for name in self.__struct_fields__ if name.endswith("_total")]
        return structs.replace(self, **{n: getattr(self, n) - getattr(earlier, n) for n in totals})
