"""The devices, and the only code that imports a vendor's package."""

import logging
import re
from typing import Protocol

from nereid.devices.base import Device
from nereid.devices.cpu import Cpu
from nereid.devices.gaudi import Gaudi
from nereid.devices.nvidia_driver import unusable_gpu
from nereid.devices.streamed import Cuda, Npu, Xpu
from nereid.devices.tenstorrent import Tenstorrent
from nereid.errors import StartupError
from nereid.settings import Settings

__all__ = ["Device", "open_device"]

log = logging.getLogger(__name__)


class Accelerator(Protocol):
    @property
    def splits_model_itself(self) -> bool: ...

    def __call__(self, settings: Settings, index: int) -> Device: ...

    def count(self) -> int:
        """Counts such devices. Raises ImportError if the vendor's package is not installed."""


# In the order in which `auto` prefers them.
ACCELERATORS: dict[str, Accelerator] = {
    "cuda": Cuda,
    "hpu": Gaudi,
    "npu": Npu,
    "xpu": Xpu,
    "tt": Tenstorrent,
}


def open_device(
    settings: Settings, group: int = 0, groups: int = 1, rank: int = 0, ranks: int = 1
) -> Device:
    """Opens the device of one rank in one of this host's groups. Ranks take consecutive ones."""
    name = settings.device
    if name == "auto":
        name = next((kind for kind in ACCELERATORS if _is_present(kind)), "cpu")
        if name == "cpu" and (cause := unusable_gpu()):
            log.warning(
                "THIS MACHINE'S NVIDIA GPU CANNOT BE USED, so the model runs on the CPU: %s. "
                "--device cpu says that this is meant",
                cause,
            )
    found = re.fullmatch(r"([a-z]+)(?::(\d{1,4}))?", name)
    if found and found[1] == "cpu":
        return Cpu(settings, groups * ranks)
    refusal = f"device {name!r} is not available"
    if not found or found[1] not in ACCELERATORS:
        raise StartupError(f"{refusal}: the kinds are auto, cpu, {', '.join(ACCELERATORS)}")
    accelerator, first = ACCELERATORS[found[1]], int(found[2] or 0)
    if accelerator.splits_model_itself:
        ranks = 1
    place, sharers = group * ranks + rank, groups * ranks
    try:
        count = accelerator.count()
    except ImportError as cause:
        raise StartupError(f"{refusal}: {cause}") from None
    if first + sharers > count:
        need = f", and {sharers} are needed from number {first} on" if sharers > 1 else ""
        if accelerator is Cuda and not count and (why := unusable_gpu()):
            need = f": {why}"
        raise StartupError(f"{refusal}: {count} of that kind can be seen{need}")
    return accelerator(settings, first + place)


def _is_present(kind: str) -> bool:
    try:
        return ACCELERATORS[kind].count() > 0
    except ImportError as cause:
        # A package that is installed but broken must be reported, not passed over for the CPU.
        return not isinstance(cause, ModuleNotFoundError)
