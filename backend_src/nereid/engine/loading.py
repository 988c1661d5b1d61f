"""Puts a checkpoint's weights on a device, at start-up and for an update."""

from collections.abc import Iterator

from torch import Tensor

from nereid.devices import Device
from nereid.engine.memory import pool_pages
from nereid.model.checkpoint import Checkpoint
from nereid.model.network import Network
from nereid.model.placer import Placer
from nereid.model.shard import WHOLE, Shard


class Loaded:
    """One rank's model, and how many pages of KV fit beside it."""

    def __init__(self, device: Device, checkpoint: Checkpoint, shard: Shard = WHOLE) -> None:
        ops, spec = device.ops(checkpoint.dtype), checkpoint.spec
        ops.int8_kv = device.settings.kv_precision == "int8"
        ops.int8_activations = device.settings.int8_activations
        weight_bytes = (
            shard.parameters(spec, checkpoint.weights.parameter_count) * ops.dtype.itemsize
        )
        self.page_count = pool_pages(device, ops, shard.narrow(spec), weight_bytes)
        self.network: Network = device.prepare(
            checkpoint.build(spec, checkpoint.weights, Placer(ops), shard)
        )

    def plan_update(self, weights: str | dict[str, Tensor]) -> Iterator[None]:
        """Checks a checkpoint's or a dict's tensors at once, and raises InvalidRequest if it must.

        Iterating replaces the weights in place, a little at a time.
        """
        raise NotImplementedError
