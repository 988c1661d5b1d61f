"""A Gaudi card: torch.compile in eager mode, or HPU graphs in lazy mode."""

import logging
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from nereid.devices.base import Device, Function, Profiler, Work, download_behind
from nereid.devices.gaudi.cache import InPlaceCacheOps
from nereid.devices.gaudi.fp8 import Fp8
from nereid.devices.gaudi.ops import GaudiOps
from nereid.devices.gaudi.variables import with_tgi_defaults
from nereid.devices.pieces import capture_in_pieces
from nereid.errors import StartupError
from nereid.model.decoder import Decoder
from nereid.model.network import Network
from nereid.ops.interface import Ops
from nereid.settings import Settings

log = logging.getLogger(__name__)


def _vendor(module: str) -> Any:
    return import_module(f"habana_frameworks.torch.{module}")


class Gaudi(Device):
    kind = "hpu"  # with no index: a process holds one card
    collectives = "hccl"
    compile_backend = "hpu_backend"
    prefers_bfloat16 = True
    compiles_every_shape = True
    batch_limits = ((30, 128, 2048),)

    def __init__(self, settings: Settings, index: int) -> None:
        self._hpu, self._core = _vendor("hpu"), _vendor("core")
        self._is_lazy = _vendor("utils.internal").is_lazy()
        self.graph_modes = ("replay" if self._is_lazy else "compile", "off")
        if settings.graphs not in ("auto", *self.graph_modes):
            mode = int(not self._is_lazy)
            raise StartupError(f"--graphs {settings.graphs} needs PT_HPU_LAZY_MODE={mode} on Gaudi")
        if settings.quantize == "fp8":
            raise StartupError("--quantize fp8 is not for Gaudi, whose FP8 is set by QUANT_CONFIG")
        settings = with_tgi_defaults(settings, self._is_lazy)
        self._take_card(settings, index)
        self._fp8 = Fp8(path) if (path := os.environ.get("QUANT_CONFIG")) else None
        if self._fp8:
            settings, self.converts_weights = _for_fp8(settings, self._fp8), True
        super().__init__(settings, torch.device(self.kind))
        if not self.is_static:
            raise StartupError(
                "Gaudi compiles a graph for every shape, so it needs --shapes static"
            )
        is_network = settings.draft_model or settings.speculation == "mtp"
        if is_network and settings.speculation != "draft":
            log.warning(
                "MTP, Medusa, EAGLE and ReDrafter weights run outside the buckets, and Gaudi "
                "stalls to compile each shape that they meet; a draft model has no such cost"
            )
        self._compilations = _vendor("hpu.metrics").metric_global("graph_compilation")
        self._capturing = self._hpu.Stream() if self.graphs == "replay" else None

    @classmethod
    def count(cls) -> int:
        hpu = _vendor("hpu")
        return int(hpu.device_count()) if hpu.is_available() else 0

    @property
    def graph_count(self) -> int:
        """The vendor's count, which includes the graphs that single operators compile."""
        return int(dict(self._compilations.stats())["TotalNumber"])

    @graph_count.setter
    def graph_count(self, _: int) -> None:
        pass

    def free_bytes(self) -> int:
        return int(self._hpu.mem_get_info()[0])

    def total_bytes(self) -> int:
        return int(self._hpu.mem_get_info()[1])

    def used_bytes(self) -> int:
        return int(self._hpu.memory_allocated())

    def ops(self, checkpoint_dtype: torch.dtype) -> Ops:
        if kind := {"auto": GaudiOps, "reference": InPlaceCacheOps}.get(self.settings.kernels):
            return kind.without(self.replaced)(self.torch, self.dtype(checkpoint_dtype))
        return super().ops(checkpoint_dtype)

    def prepare(self, network: Network) -> Network:
        if self._fp8:
            if not isinstance(network, Decoder):
                raise StartupError("QUANT_CONFIG needs a model of one of the built-in families")
            network = self._fp8.apply(network)
        self._flush()
        return network

    def finish(self) -> None:
        if self._fp8:
            self._fp8.save()

    def compile(self, function: Function) -> Function:
        if self.graphs != "compile":
            return self._flushed(function)  # so that all layers share one compiled graph
        return super().compile(function)

    def _compiler(self) -> str:
        # It must be a name: on Gaudi, transformers patches torch.compile to overrule anything else.
        return self.compile_backend

    def record(self, work: Work, ops: Ops) -> Work:
        work = self._flushed(work)
        self._flush()
        work()
        if self.graphs != "replay":
            return work
        self._hpu.synchronize()
        with self._hpu.stream(self._capturing):
            replay = capture_in_pieces(work, ops, self._begin_graph, self._flushed)
        self._hpu.synchronize()  # a capture also runs, on its own stream
        return replay

    def _begin_graph(self) -> Any:
        graph = self._hpu.HPUGraph()
        graph.capture_begin()
        return graph

    def upload(self, target: Tensor, values: NDArray[Any]) -> None:
        # Every pass begins here. Unflushed, each order of passes would compile as a new graph.
        self._flush()
        target.copy_(torch.from_numpy(values), non_blocking=True)
        self._flush()

    def download(self, source: Tensor) -> Callable[[], NDArray[Any]]:
        self._flush()
        return download_behind(source, self._hpu.Event())

    def profiler(self, name: str) -> Profiler:
        try:
            utilities = import_module("optimum.habana.utils")
        except ImportError as cause:
            log.info("profiling with torch's profiler, not HabanaProfile: %s", cause)
            return super().profiler(name)
        settings = self.settings
        profiler: Profiler = utilities.HabanaProfile(
            wait=settings.profile_wait,
            warmup=settings.profile_warmup,
            active=settings.profile_steps,
            record_shapes=settings.profile_shapes,
            output_dir=settings.profile_dir,
            name=name,
        )
        return profiler

    def _take_card(self, settings: Settings, index: int) -> None:
        if settings.tensor_parallel * settings.replicas > 1:
            # set_device notes its card here, and would keep a child process on its parent's.
            os.environ.pop("HLS_MODULE_ID", None)
        try:
            self._hpu.set_device(index)
        except AssertionError as cause:
            raise StartupError(f"cannot take Gaudi card {index}: {cause}") from None
        if settings.tensor_parallel > 1:
            _vendor("distributed.hccl")  # registers the backend

    def _flush(self) -> None:
        """In lazy mode, hands the queued operators to the card as one graph."""
        if self._is_lazy:
            self._core.mark_step()

    def _flushed(self, function: Function) -> Function:
        def flushed(*arguments: Any) -> Any:
            result = function(*arguments)
            self._flush()
            return result

        return flushed if self._is_lazy else function  # type: ignore[return-value]


def _for_fp8(settings: Settings, fp8: Fp8) -> Settings:
    needed: dict[str, Any] = {"dtype": fp8.dtype, "kernels": "auto"}
    if fp8.measures:
        # Observers keep some of their state in Python, and replicas would write to one file.
        needed |= {"graphs": "off", "replicas": 1}
    for name, value in needed.items():
        if getattr(settings, name) not in ("auto", value):
            raise StartupError(f"this QUANT_CONFIG needs --{name} {value}")
    return structs.replace(settings, **needed)
