"""What NVIDIA's kernel driver says of itself, whether or not torch can use it."""

import re
from pathlib import Path

import torch

DRIVER = Path("/proc/driver/nvidia")
CARDS = Path("/dev")


def driver_version() -> str | None:
    file = DRIVER / "version"
    found = re.search(r"\b\d{3}\.\d[\d.]*", file.read_text()) if file.exists() else None
    return found[0] if found else None


def unusable_gpu() -> str | None:
    """Explains why torch sees no GPU. Gives None if this machine or container has none."""
    if not any(CARDS.glob("nvidia[0-9]*")):
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install its CUDA build"
    return (
        f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, and the driver is "
        f"{driver_version() or 'unknown'}; update the driver or install a torch built for it, and "
        "check CUDA_VISIBLE_DEVICES"
    )
