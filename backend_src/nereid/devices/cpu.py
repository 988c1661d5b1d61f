"""The host's processor, and how much of it and of its memory this process may use."""

import logging

import psutil
import torch

from nereid import cgroups
from nereid.devices.base import Device
from nereid.errors import StartupError
from nereid.ops import cpu
from nereid.ops.interface import Ops
from nereid.ops.reference import ReferenceOps
from nereid.settings import Settings

log = logging.getLogger(__name__)


class Cpu(Device):
    prefers_static_shapes = False
    prefers_bfloat16 = True

    def __init__(self, settings: Settings, sharers: int = 1) -> None:
        """`sharers` counts the replicas and ranks on this host."""
        super().__init__(settings, torch.device("cpu"))
        self._sharers = sharers
        self._threads = settings.threads or max(1, _usable_cores() // sharers)

    def free_bytes(self) -> int:
        free = psutil.virtual_memory().available
        if limit := cgroups.memory_limit():
            free = min(free, limit - self._sharers * self.used_bytes())
        return free // self._sharers

    def used_bytes(self) -> int:
        return psutil.Process().memory_info().rss

    def ops(self, checkpoint_dtype: torch.dtype) -> Ops:
        dtype, kernels = self.dtype(checkpoint_dtype), self.settings.kernels
        if self.settings.threads or self._sharers > 1:
            torch.set_num_threads(self._threads)
        if kernels != "reference" and not self.is_static:
            obstacle = cpu.obstacle(dtype, kernels)
            if obstacle is None:
                wanted = cpu.instruction_sets() if kernels == "auto" else [kernels]
                if sound := [name for name in wanted if name not in self.replaced]:
                    return cpu.CpuOps(dtype, sound[0], self._threads)
                return ReferenceOps(self.torch, dtype)
            if kernels != "auto":
                raise StartupError(f"the {kernels} kernels cannot run: {obstacle}")
            log.warning("using the slower reference ops: %s", obstacle)
        return super().ops(checkpoint_dtype)

    def name_of_fault(self, ops: Ops, op: str) -> str:
        # An instruction set's ops share their layouts of weights, so they are replaced together.
        return ops.instruction_set if isinstance(ops, cpu.CpuOps) else op


def _usable_cores() -> int:
    return min(psutil.cpu_count(logical=False) or 1, cgroups.usable_cpus())
