"""What the engine reports."""

from typing import Literal

from msgspec import Struct, structs

from nereid.errors import NereidError

KV_BLOCK_TOKENS = 16  # the unit in which routers learn the size of the cache, on any device
FinishReason = Literal["", "length", "eos", "stop"]
Alternatives = list[tuple[int, float]]  # tokens and their log probabilities, likeliest first


class Details(Struct, array_like=True):
    """A whole request's figures. Times count from when the engine received it."""

    used_seed: int = 0
    queue_ms: float = 0
    first_token_ms: float = 0
    total_ms: float = 0
    num_steps: int = 0
    num_drafted_tokens: int = 0
    num_accepted_tokens: int = 0


class Output(Struct, array_like=True):
    """Progress in one of a request's sequences. A request's last one has details or an error."""

    request_id: str
    index: int = 0
    ids: list[int] = []
    log_probs: list[float] = []
    alternatives: list[Alternatives] = []
    held: int = 0  # bytes at the end of the reply so far that may not be shown
    finish_reason: FinishReason = ""
    beam_score: float | None = None
    cached_tokens: int = 0
    prompt_log_probs: list[float] | None = None  # only in the request's first output
    prompt_alternatives: list[Alternatives] = []  # sent with `prompt_log_probs`
    details: Details | None = None
    embedding: bytes = b""  # float32
    weights_version: int = 0
    error: str = ""
    error_code: str = ""
    began_at: float = 0  # if set, this only tells when the first step began, by time.monotonic

    @classmethod
    def failure(cls, request_id: str, error: NereidError) -> "Output":
        return cls(request_id, error=str(error), error_code=error.code)

    @property
    def is_last(self) -> bool:
        return bool(self.details or self.error)

    def absorb(self, later: "Output") -> None:
        self.ids += later.ids
        self.log_probs += later.log_probs
        self.alternatives += later.alternatives
        self.held, self.finish_reason = later.held, later.finish_reason
        self.beam_score, self.details = later.beam_score, later.details


class Stats(Struct):
    """Names that end in _total count from the engine's start. The rest are current."""

    generated_tokens_total: int = 0
    prompt_tokens_total: int = 0
    cached_tokens_total: int = 0
    drafted_tokens_total: int = 0
    accepted_tokens_total: int = 0
    preemptions_total: int = 0
    late_shapes_total: int = 0
    images_encoded_total: int = 0
    replica_restarts_total: int = 0
    log_lines_dropped_total: int = 0
    engine_backlog_bytes: int = 0
    guide_bytes: int = 0
    kernels_replaced: int = 0
    requests_running: int = 0
    requests_waiting: int = 0
    kv_pages_used: int = 0
    kv_pages: int = 0
    kv_blocks: int = 0

    def since(self, earlier: "Stats") -> "Stats":
        totals = [name for name in self.__struct_fields__ if name.endswith("_total")]
        return structs.replace(self, **{n: getattr(self, n) - getattr(earlier, n) for n in totals})


def gather(by_index: dict[int, Output], output: Output) -> None:
    """Adds an output to those of its sequence."""
    if output.index in by_index:
        by_index[output.index].absorb(output)
    else:
        by_index[output.index] = output
