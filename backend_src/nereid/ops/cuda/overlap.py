"""Lets a kernel start while the one before it still runs, from sm_90 on.

NVIDIA calls this programmatic dependent launch. It hides the gap between kernels, and lets a
product fetch its weights while its inputs are being computed.

No step writes those weights. A live update does, but the next step begins with an upload, which no
kernel overlaps. Adapters' slots are read only by kernels that do not overlap.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Overlapping:
    """Marks a kernel that writes nothing, and reads only weights, before `wait_for_inputs`."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        return partial(self._kernel[grid], launch_pdl=can_overlap())


@triton.constexpr_function
def can_overlap() -> bool:
    return not triton.knobs.runtime.interpret and bool(tl.target_info.cuda_capability_geq(9))


@triton.jit
def wait_for_inputs() -> None:
    """Lets the next kernel start, and waits until all earlier ones have finished."""
    if can_overlap():
        gdc_launch_dependents()
        gdc_wait()
