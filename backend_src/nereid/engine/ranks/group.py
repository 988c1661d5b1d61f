"""What rank 0 and its followers do alike: find their places, and load their shards."""

import os
from abc import ABC, abstractmethod
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from nereid.devices import Device, open_device
from nereid.devices.environment import with_variables
from nereid.engine.loading import LoadedModel
from nereid.engine.memory import NO_DRAFTER, DrafterFootprint, PoolSize
from nereid.engine.ranks.wire import Wire
from nereid.errors import StartupError, Unavailable
from nereid.model.checkpoint import Checkpoint
from nereid.model.shard import Shard
from nereid.ops.exchange import Exchange
from nereid.ops.interface import Ops
from nereid.processes import torchrun_place
from nereid.settings import Settings

# A collective waits while another rank compiles. A stall in serving is caught far sooner.
COLLECTIVE_TIMEOUT = timedelta(hours=1)


class RankGroup(ABC):
    rank: int
    wires: dict[int, Wire]  # by the rank at the other end

    @abstractmethod
    def least(self, value: int) -> int:
        """Waits for every rank's value, and gives the least."""

    @abstractmethod
    def store(self) -> dist.Store: ...

    def load(
        self, device: Device, checkpoint: Checkpoint, drafter: DrafterFootprint = NO_DRAFTER
    ) -> LoadedModel:
        exchange = Exchange(device.torch)

        def add_up(ops: Ops, x: Tensor) -> Tensor:
            if not dist.is_initialized():  # the kernels' check, which each rank makes alone
                return x
            if device.graphs_hold_collectives:
                dist.all_reduce(x)
                return x
            if device.graphs != "replay":
                return ops.on_host(_all_reduce, x)
            (held,) = exchange.carve(x)
            return x.copy_(ops.on_host(_all_reduce, held.copy_(x)))

        shard = Shard(self.rank, device.settings.tensor_parallel, add_up)
        loaded = LoadedModel(device, checkpoint, shard, drafter)
        # The ranks agree over their wires first, because making the process group would wait in
        # silence for a rank that could not load.
        loaded.pool = PoolSize(*map(self.least, loaded.pool))
        is_grid = int(loaded.network.ops.layout == "grid")
        if self.least(is_grid) != -self.least(-is_grid):
            raise StartupError("the attention kernels failed their check on only some of the ranks")
        added = {name: value for name, value in self._interfaces() if name not in os.environ}
        with with_variables(added):
            dist.init_process_group(
                device.collectives,
                store=self.store(),
                rank=shard.rank,
                world_size=shard.count,
                timeout=COLLECTIVE_TIMEOUT,
            )
            # The variables must still be set: some libraries connect at their first collective.
            replaced = torch.full((1,), float(len(device.replaced)), device=device.torch)
            _all_reduce(replaced)
        device.replaced_by_other_ranks = int(replaced) - len(device.replaced)
        return loaded

    def _interfaces(self) -> list[tuple[str, str]]:
        if not torchrun_place():
            return [(f"{library}_SOCKET_IFNAME", "lo") for library in ("GLOO", "NCCL", "HCCL")]
        # By itself gloo takes the host name's address, which other hosts often cannot reach.
        used = {wire.address for wire in self.wires.values()} - {"127.0.0.1"}
        return [
            ("GLOO_SOCKET_IFNAME", name)
            for name, addresses in psutil.net_if_addrs().items()
            if any(each.address in used for each in addresses)
        ]


def _all_reduce(x: Tensor) -> None:
    try:
        dist.all_reduce(x)
    except RuntimeError as cause:
        raise Unavailable(f"a rank has died or cannot be reached: {cause}") from None


def own_device(settings: Settings, replica: int, rank: int) -> Device:
    if place := torchrun_place():
        return open_device(settings, place.local_rank, place.local_ranks)
    return open_device(settings, replica, settings.replicas, rank, settings.tensor_parallel)
