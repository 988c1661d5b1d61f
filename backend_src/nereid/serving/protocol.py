"""The messages between the engine's process and those attached to it."""

import uuid

import msgspec
from msgspec import Struct

from nereid.engine.outputs import Output, Stats
from nereid.options import EmbeddingOptions, Options
from nereid.serving.update_folder import PinnedCheckpoint
from nereid.text.tokenizer import TokenizerData

BACKPRESSURE_SECONDS = 0.1  # for which a Behind holds back chunks


class EngineMessage(Struct, tag=True, array_like=True):
    pass


class Subscribe(EngineMessage):
    """To the engine: this process submits requests, so it hears of every cancellation."""


class Submit(EngineMessage):
    request_id: str
    prompt: list[int]
    options: Options
    conversation: str = ""  # the same for all of its turns


class Embed(EngineMessage):
    request_id: str
    prompt: list[int]
    options: EmbeddingOptions


class Update(EngineMessage):
    """A replica answers with an empty output when it could write, and then waits for Commit."""

    request_id: str
    checkpoint: PinnedCheckpoint


class Commit(EngineMessage):
    pass


class Cancel(EngineMessage):
    request_id: str


class Drain(EngineMessage):
    """To the engine: refuse new requests, and answer with Drained when the rest have ended."""


class Ping(EngineMessage):
    """To the engine, which answers between steps."""


class Backpressure(EngineMessage, tag="Behind"):
    """From postprocessing, by way of the engine, to every subscriber: chunks are piling up."""


class Pong(EngineMessage):
    """Also sent unasked, when its answer changes."""

    is_serving: bool


class Ready(EngineMessage):
    """The engine's first message, unless that is Failed."""

    pid: int
    tokenizer: TokenizerData


class StartupFailed(EngineMessage, tag="Failed"):
    reason: str


class Progress(EngineMessage):
    """Sent after every step to each process with requests, which thus knows the steps' pace."""

    outputs: list[Output]


class Report(EngineMessage):
    """Sent to one subscriber. Totals are increases since the last report."""

    stats: Stats
    weights_version: int
    is_first: bool  # of this process


class Drained(EngineMessage):
    pass


Request = Submit | Embed | Update
_ToEngine = Request | Subscribe | Commit | Cancel | Drain | Ping | Backpressure
_FromEngine = Ready | StartupFailed | Progress | Report | Drained | Pong
DECODER = msgspec.msgpack.Decoder(_ToEngine | _FromEngine)


def new_id() -> str:
    """Triton's request ids may be empty or repeated."""
    return uuid.uuid4().hex
