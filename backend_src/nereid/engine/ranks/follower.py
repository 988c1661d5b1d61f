"""A rank other than 0: `python -m nereid.engine.ranks.follower RANK [SOCKET_FD]`.

Without a socket it finds rank 0 by torchrun's variables. It ends when rank 0 does.
"""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from nereid.engine.images.loading import with_images
from nereid.engine.monitor import StepMonitor
from nereid.engine.ranks import wire
from nereid.engine.ranks.group import COLLECTIVE_TIMEOUT, RankGroup, own_device
from nereid.engine.ranks.wire import Wire
from nereid.engine.runners.factory import make_runner
from nereid.engine.speculation.mtp_loading import without_mtp
from nereid.errors import InvalidRequest, StartupError, Unavailable
from nereid.logs import log_to_stderr
from nereid.model.checkpoint import open_model
from nereid.processes import torchrun_place
from nereid.settings import Settings


class Follower(RankGroup):
    def __init__(self, rank: int, leader: Wire, host: str) -> None:
        self.rank, self._leader, self._host = rank, leader, host
        self.wires = {0: leader}
        leader.when_broken(lambda: os._exit(0))
        hello = leader.receive()
        assert isinstance(hello, wire.Hello)
        self._hello = hello

    def least(self, value: int) -> int:
        self._leader.send(wire.Number(value))
        answer = self._leader.receive()
        assert isinstance(answer, wire.Number)
        return answer.value

    def store(self) -> dist.Store:
        return dist.TCPStore(self._host, self._hello.store_port, timeout=COLLECTIVE_TIMEOUT)

    def follow(self) -> None:
        settings, replica = self._hello.settings, self._hello.replica
        try:
            device = own_device(settings, replica, self.rank)
            monitor = StepMonitor(device, replica, self.rank)
            checkpoint = without_mtp(open_model(settings).within_context(settings))
            loaded = self.load(device, with_images(checkpoint, device.settings))
        except StartupError as error:
            self._leader.send(wire.Failed(str(error)))
            return
        runner = make_runner(device, loaded.network, loaded.pool, lora=loaded.lora)
        lora_writes: dict[int, Iterator[None]] = {}  # by slot
        while True:
            match self._leader.receive():
                case wire.Step() as message:
                    step = message.segments()
                    monitor.before_step()
                    runner.submit(step)
                    monitor.after_step(step, runner.shape_stats)
                case wire.Move(table, moves):
                    runner.move(table, moves)
                case wire.Warm(shape):
                    runner.warm(shape)
                case wire.DummyStep(rows):
                    runner.dummy_step(rows)
                case wire.PlanUpdate(path):
                    with self._answering():
                        writes = loaded.plan_update(path)
                case wire.WriteUpdate():
                    list(writes)
                case wire.WriteLora(slot, path, matrix):
                    if not matrix:
                        lora_writes[slot] = runner.write_lora(slot, path)
                    with self._answering():
                        next(lora_writes[slot])
                case wire.Idle():
                    monitor.note_idle()

    @contextmanager
    def _answering(self) -> Iterator[None]:
        """Tells rank 0 whether the block's work was refused."""
        try:
            yield
            self._leader.send(wire.Number(0))
        except InvalidRequest as error:
            self._leader.send(wire.Failed(str(error)))


def _connect(host: str, port: int) -> Wire:
    while True:
        with suppress(OSError):
            return Wire(socket.create_connection((host, port), timeout=10))
        time.sleep(0.5)


def main() -> None:
    log_to_stderr()
    rank, host = int(sys.argv[1]), "127.0.0.1"
    if place := torchrun_place():
        host = place.first_host
        leader = _connect(host, Settings.from_environment().group_port)
        leader.send(wire.Number(rank))
    else:
        leader = Wire(socket.socket(fileno=int(sys.argv[2])))
    with suppress(ConnectionError, EOFError, Unavailable):
        Follower(rank, leader, host).follow()


if __name__ == "__main__":
    main()
