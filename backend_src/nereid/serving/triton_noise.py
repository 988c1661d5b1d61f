"""Lines of Triton's log that look like errors, and are not."""

import re
from collections.abc import Callable
from pathlib import Path

from nereid.serving.readiness import MISSING_BACKEND, SENTINEL

_ALWAYS = [
    # That is how the supervisor makes Triton unready, and it logs the true reason itself.
    rf"failed to load '{SENTINEL}' version \d: .* backend '{MISSING_BACKEND}'",
    r"^Signal \(15\) received\.$",
]
# Triton is built for CUDA, and says so several times where there is none.
_WITHOUT_GPU = [
    r"Unable to allocate pinned system memory, pinned memory pool will not be available",
    r"failed to allocate pinned system memory: no pinned memory pool, falling back",
    r"CudaDriverHelper has not been initialized",
    r"unable to create stream for \w+: (CUDA driver version is insufficient|no CUDA-capable)",
    r"^Error: Failed to initialize NVML$",
    r"DCGM unable to start: DCGM initialization error",
]
# Where a program finds NVIDIA's driver, under Linux and under WSL.
_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))


def noise_filter(is_verbose: bool) -> Callable[[bytes], object]:
    """Makes the test of whether to leave a line out. With a verbose Triton, none is."""
    if is_verbose:
        return lambda line: False
    has_gpu = any(path.exists() for path in _DRIVER_FILES)
    return re.compile("|".join(_ALWAYS + ([] if has_gpu else _WITHOUT_GPU)).encode()).search
