"""The messages between the engine's process and those attached to it."""

import uuid

import msgspec
from msgspec import Struct

from nereid.engine.lora.adapter import LoraAdapter, LoraUsage
from nereid.engine.outputs import Output, Stats
from nereid.options import EmbeddingOptions, Options
from nereid.serving.update_folder import PinnedCheckpoint
from nereid.text.images import ImageFile
from nereid.text.tokenizer import TokenizerData

BACKPRESSURE_SECONDS = 0.1  # how long one Backpressure message holds back chunks


class EngineMessage(Struct, tag=True, array_like=True):
    """A message's tag on the socket is its class's name."""


class Subscribe(EngineMessage):
    """To the engine: this process submits requests, so it hears of every cancellation."""


class Submit(EngineMessage):
    request_id: str
    prompt: list[int]
    options: Options
    conversation: str = ""  # the same for all of its turns
    group: str = ""  # requests of one group share one turn in the queue
    images: tuple[ImageFile, ...] = ()


class Embed(EngineMessage):
    request_id: str
    prompt: list[int]
    options: EmbeddingOptions
    group: str = ""


class Update(EngineMessage):
    """To the engine: load other weights.

    A replica answers with an empty output when it could write them, and then waits for Commit.
    """

    request_id: str
    checkpoint: PinnedCheckpoint


class ChangeLora(EngineMessage):
    """To the engine: load an adapter or, given none, unload the one of that name.

    A replica only checks the adapter. Its router keeps the set.
    """

    request_id: str
    name: str
    adapter: LoraAdapter | None = None
    replaces: bool = False  # whether it may replace a loaded adapter of that name


class Loras(EngineMessage):
    """Every adapter that requests may name. From the engine, and from a router to its replicas."""

    adapters: list[LoraAdapter]


class Commit(EngineMessage):
    """From the router to a replica: all have checked the update, so write it."""


class Cancel(EngineMessage):
    request_id: str


class CancelKeys(EngineMessage):
    """From a generator, by way of the engine, to the other models: clients' keys to cancel."""

    keys: list[str]


class Drain(EngineMessage):
    """To the engine: refuse new requests, and answer with Drained when the rest have ended."""


class Ping(EngineMessage):
    """To the engine: a health check, which it answers with Pong between steps."""

    dropped_log_lines: int = 0  # by the sender, since its last Ping


class WaitingCount(EngineMessage):
    """To the engine, for its gauge: how many requests wait in the sender's process."""

    count: int


class Receipt(EngineMessage):
    """From postprocessing, by way of the engine: a large reply was sent, or a chunk was not."""

    request_id: str
    error: str = ""


class Backpressure(EngineMessage):
    """From postprocessing, by way of the engine, to every subscriber: chunks are piling up."""


class Pong(EngineMessage):
    """The engine's answer to Ping. It is also sent unasked, when `is_serving` changes."""

    is_serving: bool


SHARED_BYTES = 128 << 10


class Ready(EngineMessage):
    """The engine's first message on each connection, once it has loaded."""

    pid: int
    tokenizer: TokenizerData
    batch_size: int  # of one replica; it may follow the device
    shared_file: int  # the engine's descriptor of SHARED_BYTES, which its clients may map


class StartupFailed(EngineMessage):
    """Sent in place of Ready by an engine that could not load."""

    reason: str


class StepOutputs(EngineMessage):
    """A step's outputs. Each process with requests gets one every step, and so knows the pace."""

    outputs: list[Output]


class StatsReport(EngineMessage):
    """The engine's statistics, for one subscriber. Totals are increases since the last report."""

    stats: Stats
    weights_version: int
    is_first: bool  # whether this is the engine process's first report
    lora_usage: LoraUsage


class Drained(EngineMessage):
    """The engine's answer to Drain: no request is left."""


Request = Submit | Embed | Update | ChangeLora
_ToEngine = Request | Subscribe | Commit | Cancel | Drain | Ping | WaitingCount
_BetweenModels = Backpressure | Receipt | CancelKeys
_FromEngine = Ready | StartupFailed | StepOutputs | StatsReport | Drained | Pong | Loras
DECODER = msgspec.msgpack.Decoder(_ToEngine | _BetweenModels | _FromEngine)


def new_id() -> str:
    """A unique id for an engine request. Triton's own ids may be empty or repeated."""
    return uuid.uuid4().hex
