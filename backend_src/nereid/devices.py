"""Chooses the device and the ops that run on it, and knows how much it can hold."""

import logging
import math
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from nereid.errors import StartupError
from nereid.ops import cpu
from nereid.ops.interface import Ops
from nereid.ops.reference import ReferenceOps
from nereid.settings import Settings

log = logging.getLogger(__name__)

CGROUP = Path("/sys/fs/cgroup")


def choose_ops(settings: Settings, checkpoint_dtype: torch.dtype) -> Ops:
    device = choose_device(settings.device)
    if settings.dtype != "auto":
        dtype = getattr(torch, settings.dtype)
    elif device.type == "cpu" and checkpoint_dtype == torch.float16:
        dtype = torch.bfloat16
    else:
        dtype = checkpoint_dtype

    if settings.kernels != "reference":
        obstacle = cpu.obstacle(device, dtype, settings.kernels)
        if obstacle is None:
            return cpu.CpuOps(dtype, settings.kernels, settings.threads or _usable_cores())
        if settings.kernels != "auto":
            raise StartupError(f"the {settings.kernels} kernels cannot run: {obstacle}")
        log.warning("using the slower reference ops: %s", obstacle)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    return ReferenceOps(device, dtype)


def free_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return int(torch.get_device_module(device).mem_get_info(device)[0])
    free = psutil.virtual_memory().available
    # psutil sees the host, not a container's limit. The file is absent or "max" without one.
    with suppress(OSError, ValueError):
        limit = int((CGROUP / "memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def _usable_cores() -> int:
    cores = min(psutil.cpu_count(logical=False) or 1, len(psutil.Process().cpu_affinity()))
    with suppress(OSError, ValueError):
        quota, period = map(int, (CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as cause:
        reason = str(cause).splitlines()[0][:200]
        raise StartupError(f"device {name!r} is not available: {reason}") from None
