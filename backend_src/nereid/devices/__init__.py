"""The devices, and the only code that names a vendor."""

import re
from typing import Protocol

from nereid.devices.base import Device
from nereid.devices.cpu import Cpu
from nereid.devices.streamed import Cuda, Npu, Xpu
from nereid.errors import StartupError
from nereid.settings import Settings

__all__ = ["Device", "open_device"]


class Accelerator(Protocol):
    def __call__(self, settings: Settings, index: int) -> Device: ...

    def count(self) -> int:
        """How many there are. Raises ImportError if the vendor's package is not installed."""


# In the order in which `auto` prefers them.
ACCELERATORS: dict[str, Accelerator] = {"cuda": Cuda, "npu": Npu, "xpu": Xpu}


def open_device(settings: Settings, place: int = 0, sharers: int = 1) -> Device:
    """For one of the `sharers` processes on this host, which take consecutive devices."""
    name = settings.device
    if name == "auto":
        name = next((kind for kind in ACCELERATORS if _is_present(kind)), "cpu")
    found = re.fullmatch(r"([a-z]+)(?::(\d{1,4}))?", name)
    if found and found[1] == "cpu":
        return Cpu(settings, sharers)
    refusal = f"device {name!r} is not available"
    if not found or found[1] not in ACCELERATORS:
        raise StartupError(f"{refusal}: the kinds are auto, cpu, {', '.join(ACCELERATORS)}")
    accelerator, first = ACCELERATORS[found[1]], int(found[2] or 0)
    try:
        count = accelerator.count()
    except ImportError as cause:
        raise StartupError(f"{refusal}: {cause}") from None
    if first + sharers > count:
        need = f", and {sharers} are needed from number {first} on" if sharers > 1 else ""
        raise StartupError(f"{refusal}: {count} of that kind can be seen{need}")
    return accelerator(settings, first + place)


def _is_present(kind: str) -> bool:
    try:
        return ACCELERATORS[kind].count() > 0
    except ModuleNotFoundError:
        return False
