"""The ops on each device that a model's rules name."""

import re

import torch
from msgspec import structs

from nereid.devices.base import Device
from nereid.devices.cpu import Cpu
from nereid.errors import StartupError
from nereid.ops.interface import Ops
from nereid.ops.placed import PlacedOps


class Places:
    def __init__(self, device: Device, checkpoint_dtype: torch.dtype) -> None:
        self.devices: dict[Ops, Device] = {}
        self._device = device
        self.main = self._add(device, device.ops(checkpoint_dtype))
        self._named = {"main": self.main, device.kind: self.main}

    def ops_on(self, name: str) -> Ops:
        if name not in self._named:
            self._named[name] = self._open(name)
        return self._named[name]

    def joined(self) -> Ops:
        """The ops that the whole model runs on. Call it once the rules have named every device."""
        others = [ops for ops in self.devices if ops is not self.main]
        return PlacedOps(self.main, others) if others else self.main

    def _open(self, name: str) -> Ops:
        device, settings = self._device, self._device.settings
        sharers = settings.tensor_parallel * settings.replicas
        if name == "cpu":
            host = Cpu(
                structs.replace(settings, dtype="auto", shapes="auto", graphs="auto"), sharers
            )
            host.findings, host.replaced = device.findings, device.replaced
            return self._add(host, host.ops(self.main.dtype))
        refusal = f"device {name!r} is not available"
        if not (found := re.fullmatch(rf"{device.kind}:(\d{{1,4}})", name)):
            known = ", ".join(dict.fromkeys(["main", "cpu", device.kind]))
            raise StartupError(f"{refusal}: the model is on {device.kind}, so there are {known}")
        if sharers > 1:
            raise StartupError(f"{refusal}: with several ranks or replicas, leave out the number")
        try:
            other = device.sibling(int(found[1]))
        except StartupError as cause:
            raise StartupError(f"{refusal}: {cause}") from None
        return self.main if other is device else self._add(other, other.ops(self.main.dtype))

    def _add(self, device: Device, ops: Ops) -> Ops:
        ops.int8_kv = device.settings.kv_precision == "int8"
        ops.int8_activations = bool(device.settings.int8_activations)
        self.devices[ops] = device
        return ops
