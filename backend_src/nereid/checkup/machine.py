"""What a bug report needs to know about the machine."""

import platform
import shutil
from importlib.metadata import distributions

import psutil
import torch

from nereid.devices.base import GIB
from nereid.devices.nvidia_driver import driver_version

PACKAGES = {"nereid-llm", "torch", "triton", "transformers", "numpy", "nvidia-pytriton"}
PACKAGES |= {"habana-torch-plugin", "torch-npu", "ttnn"}


def describe() -> dict[str, str]:
    facts = {
        "system": platform.platform(),
        "python": platform.python_version(),
        "processor": f"{torch.cpu.get_capabilities()['cpu_name']}, {psutil.cpu_count()} threads",
        "host memory": f"{psutil.virtual_memory().total / GIB:.1f} GiB",
        # Triton passes every request and response through it.
        "shared memory": f"{shutil.disk_usage('/dev/shm').free / GIB:.1f} GiB free in /dev/shm",
    }
    if driver := driver_version():
        facts["NVIDIA driver"] = f"{driver}; torch's CUDA is {torch.version.cuda}"
    versions = {(each.name or "").replace("_", "-"): each.version for each in distributions()}
    return facts | {name: versions[name] for name in sorted(PACKAGES & versions.keys())}
