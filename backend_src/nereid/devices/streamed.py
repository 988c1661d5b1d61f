"""NVIDIA GPUs, Ascend NPUs and Intel XPUs, whose torch modules follow torch.cuda's."""

import importlib
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from nereid.devices.base import Device, Profiler, Work, download_behind
from nereid.devices.pieces import capture_in_pieces
from nereid.errors import StartupError
from nereid.ops.interface import Ops
from nereid.settings import Settings

log = logging.getLogger(__name__)

PLAIN = {"kernels": "reference", "shapes": "dynamic", "graphs": "off"}


class Streamed(Device):
    """A device with streams, events and graphs."""

    graph_class: str
    batch_limits: tuple[tuple[int, int, int], ...] = ((30, 128, 2048),)

    def __init__(self, settings: Settings, index: int) -> None:
        self._vendor, self._index = self.module(), index
        self.make_current()
        if hasattr(self._vendor, self.graph_class):
            self.graph_modes = ("replay", *self.graph_modes)
        super().__init__(settings, self.locate(index))
        self._captured: list[Any] = []
        self._capturing = self._vendor.Stream()
        # Graphs share memory, since they run one at a time and leave results in lasting buffers.
        self._pool = self._vendor.graph_pool_handle() if self.graphs == "replay" else None

    @classmethod
    def module(cls) -> Any:
        return getattr(torch, cls.kind)

    @classmethod
    def count(cls) -> int:
        return int(cls.module().device_count()) if cls.module().is_available() else 0

    @property
    def name(self) -> str:
        return str(self._vendor.get_device_name(self._index))

    def locate(self, index: int) -> torch.device:
        return torch.device(self.kind, index)

    def pinned(self, values: Tensor) -> Tensor:
        return values.pin_memory()

    def sibling(self, index: int) -> Device:
        if index >= self.count():
            raise StartupError(f"{self.count()} of that kind can be seen")
        if index == self._index:
            return self
        # The other device gets plain torch, because our kernels launch on the current one.
        other = type(self)(structs.replace(self.settings, **PLAIN), index)
        self.make_current()
        return other

    def free_bytes(self) -> int:
        self._vendor.empty_cache()
        return int(self._vendor.mem_get_info(self._index)[0])

    def total_bytes(self) -> int:
        return int(self._vendor.mem_get_info(self._index)[1])

    def used_bytes(self) -> int:
        return int(self._vendor.memory_allocated())

    def dtype(self, checkpoint_dtype: torch.dtype) -> torch.dtype:
        lacks = checkpoint_dtype == torch.bfloat16 and not self.has_bfloat16()
        return super().dtype(torch.float16 if lacks else checkpoint_dtype)

    def has_bfloat16(self) -> bool:
        return bool(self._vendor.is_bf16_supported(including_emulation=False))

    def record(self, work: Work, ops: Ops) -> Work:
        # A first run compiles kernels and sets up libraries, which a capture does not allow.
        work()
        if self.graphs != "replay":
            return work
        self._vendor.synchronize()
        with self._vendor.stream(self._capturing):
            return capture_in_pieces(work, ops, self._begin_graph)

    def _begin_graph(self) -> Any:
        graph = getattr(self._vendor, self.graph_class)()
        graph.capture_begin(pool=self._pool)
        self._captured.append(graph)
        self.graph_count += 1
        return graph

    def drop_graphs(self) -> None:
        while self._captured:
            self._captured.pop().reset()

    def make_current(self) -> None:
        self._vendor.set_device(self._index)

    def upload(self, target: Tensor, values: NDArray[Any]) -> None:
        # torch does not reuse pinned memory until the copies from it have run.
        target.copy_(self.pinned(torch.from_numpy(values)), non_blocking=True)

    def download(self, source: Tensor) -> Callable[[], NDArray[Any]]:
        return download_behind(source, self._vendor.Event())


class Cuda(Streamed):
    kind, graph_class, collectives = "cuda", "CUDAGraph", "nccl"
    graphs_hold_collectives = True
    batch_limits = (14, 128, 2048), (30, 256, 4096), (70, 1024, 8192)

    def __init__(self, settings: Settings, index: int) -> None:
        super().__init__(settings, index)
        self.has_fp8 = self._vendor.get_device_capability() >= (8, 9)

    @property
    def name(self) -> str:
        card = self._vendor.get_device_properties(self._index)
        kib = card.shared_memory_per_block_optin // 1024
        return f"{card.name}, sm_{card.major}{card.minor}, {kib} KiB of shared memory a block"

    def ops(self, checkpoint_dtype: torch.dtype) -> Ops:
        if self.settings.kernels == "auto" and self.graphs != "compile":
            if (obstacle := self._obstacle()) is None:
                from nereid.ops.cuda import CudaOps

                return CudaOps.without(self.replaced)(self.torch, self.dtype(checkpoint_dtype))
            log.warning("using plain torch ops, which are slower: %s", obstacle)
        return super().ops(checkpoint_dtype)

    def _obstacle(self) -> str | None:
        """Why the kernels cannot run, if they cannot."""
        if self._vendor.get_device_capability() < (8,):
            return "the kernels need sm_80 or later"
        if not importlib.util.find_spec("triton"):
            return "the kernels need the triton package"
        try:
            # Triton builds its launcher with the host's C compiler.
            importlib.import_module("triton.runtime").driver.active.get_current_target()
        except Exception as cause:
            return f"the kernels need a C compiler and Python.h (gcc and python3-dev): {cause}"
        return None


class Xpu(Streamed):
    kind, graph_class, collectives = "xpu", "XPUGraph", "xccl"


class Npu(Streamed):
    kind, graph_class, collectives = "npu", "NPUGraph", "hccl"
    compile_backend = "npu"

    @classmethod
    def module(cls) -> Any:
        return importlib.import_module("torch_npu").npu

    def has_bfloat16(self) -> bool:
        return bool(self._vendor.is_bf16_supported())

    def profiler(self, name: str) -> Profiler:
        return self._profiler_from(importlib.import_module("torch_npu").profiler, name)
