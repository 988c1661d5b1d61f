"""Rank 0: gathers its followers, and passes its runner's work on to them."""

import gc
import logging
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import msgspec
import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from nereid.devices import Device
from nereid.engine.loading import LoadedModel
from nereid.engine.ranks import wire
from nereid.engine.ranks.group import COLLECTIVE_TIMEOUT, RankGroup
from nereid.engine.ranks.wire import RankMessage, Wire
from nereid.engine.runners.base import Runner
from nereid.engine.search.draws import Draw, Drawn
from nereid.engine.sequence import Segment
from nereid.engine.updates import NewWeights
from nereid.errors import InvalidRequest, NereidError, StartupError, Unavailable
from nereid.model.lora.buffers import LoraBuffers
from nereid.processes import start_module, torchrun_place
from nereid.settings import Settings

log = logging.getLogger(__name__)

GREETING_SECONDS = 5
PATIENCE_SECONDS = 30


class Leader(RankGroup):
    """Rank 0's end of the group. The other ranks end when it is closed or dropped."""

    rank = 0

    def __init__(self, device: Device, replica: int, on_broken: Callable[[str], object]) -> None:
        settings, self._on_broken = device.settings, on_broken
        if dist.is_initialized():
            gc.collect()  # the group may be that of an engine that has been dropped
        if dist.is_initialized():
            raise StartupError("--tensor-parallel: this process already has a process group")
        self.wires: dict[int, Wire] = {}
        self._is_watching = False
        self.close = weakref.finalize(self, _close, self.wires, device)
        host = "" if torchrun_place() else "127.0.0.1"
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            timeout=COLLECTIVE_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        (self._accept if torchrun_place() else self._start)(settings)
        self.tell(wire.Hello(settings, replica, port))

    def store(self) -> dist.Store:
        return self._store

    def least(self, value: int) -> int:
        value = min([value, *self._answers(StartupError)])
        if not self._is_watching:  # a death before the first answers is a failure to load
            self._is_watching = True
            for rank, follower in self.wires.items():
                follower.when_broken(partial(self._on_broken, f"rank {rank} has died"))
        self.tell(wire.Number(value))
        return value

    def plan_update(self, own: LoadedModel, weights: NewWeights) -> Iterator[None]:
        if not isinstance(weights, str):
            raise InvalidRequest("with tensor parallelism, new weights must come from files")
        writes = own.plan_update(weights)
        self.tell(wire.PlanUpdate(weights))
        self._answers(InvalidRequest)

        def write() -> Iterator[None]:
            self.tell(wire.WriteUpdate())
            yield from writes

        return write()

    def write_lora(self, own: LoraBuffers, slot: int, path: str) -> Iterator[None]:
        """The ranks write each matrix together, so that none holds up a step for long."""
        writes = own.write(slot, path)
        for matrix in range(len(own.low_ranks)):
            self.tell(wire.WriteLora(slot, path, matrix))
            try:
                next(writes)
            finally:
                self._answers(InvalidRequest)
            yield

    def _answers(self, refusal: type[NereidError]) -> list[int]:
        answers: dict[int, RankMessage] = {}
        for rank, follower in self.wires.items():
            try:
                answers[rank] = follower.receive()
            except (OSError, EOFError):
                answers[rank] = wire.Failed("it died while loading, perhaps for lack of memory")
        for rank, answer in answers.items():
            if isinstance(answer, wire.Failed):
                raise refusal(f"rank {rank}: {answer.reason}")
        return [answer.value for answer in answers.values() if isinstance(answer, wire.Number)]

    def tell(self, message: RankMessage) -> None:
        for rank, follower in self.wires.items():
            try:
                follower.send(message)
            except OSError:
                raise Unavailable(f"rank {rank} has died") from None

    def _start(self, settings: Settings) -> None:
        for rank in range(1, settings.tensor_parallel):
            ours, theirs = socket.socketpair()
            with theirs:
                fd = theirs.fileno()
                start_module("nereid.engine.ranks.follower", [rank, fd], {}, [fd])
            self.wires[rank] = Wire(ours)

    def _accept(self, settings: Settings) -> None:
        try:
            listener = socket.create_server(("", settings.group_port))
        except OSError as cause:
            raise StartupError(f"cannot listen on --group-port: {cause.strerror}") from None
        listener.settimeout(PATIENCE_SECONDS)
        with listener:
            while missing := sorted({*range(1, settings.tensor_parallel)} - self.wires.keys()):
                log.info("waiting on port %d for ranks %s", settings.group_port, missing)
                with suppress(OSError, EOFError, msgspec.DecodeError):
                    follower = Wire(listener.accept()[0])
                    greeting = follower.receive(GREETING_SECONDS)
                    if isinstance(greeting, wire.Number) and greeting.value in missing:
                        self.wires[greeting.value] = follower


def _close(wires: dict[int, Wire], device: Device) -> None:
    device.drop_graphs()  # NCCL's shutdown would wait for graphs that hold its collectives
    for follower in wires.values():
        follower.close()
    if dist.is_initialized():
        dist.destroy_process_group()


class LeadingRunner(Runner):
    """Wraps rank 0's runner, and tells the other ranks each thing that they must do too."""

    def __init__(self, own: Runner, leader: Leader) -> None:
        super().__init__(own.page_count, own.state_count)
        self._own, self._leader = own, leader
        self.shape_count, self.shape_stats = own.shape_count, own.shape_stats
        self.windows, self.lora, self.can_draw = own.windows, own.lora, own.can_draw

    def submit(self, segments: list[Segment]) -> list[Tensor]:
        self._leader.tell(wire.Step.of(segments))
        return self._own.submit(segments)

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        return self._own.logits(rows)

    def states(self, rows: range) -> NDArray[np.float32]:
        return self._own.states(rows)

    def draw(self, draws: list[Draw]) -> Callable[[], list[Drawn]]:
        return self._own.draw(draws)

    def move(self, table: int, moves: list[tuple[int, int]]) -> None:
        self._leader.tell(wire.Move(table, moves))
        self._own.move(table, moves)

    def write_lora(self, slot: int, path: str) -> Iterator[None]:
        assert self.lora
        return self._leader.write_lora(self.lora, slot, path)

    def warm(self, shape: int) -> None:
        self._leader.tell(wire.Warm(shape))
        self._own.warm(shape)

    def note_idle(self) -> None:
        with suppress(Unavailable):
            self._leader.tell(wire.Idle())

    def dummy_step(self, rows: int) -> None:
        self._leader.tell(wire.DummyStep(rows))
        self._own.dummy_step(rows)
