"""What the engine asks of a device. The defaults suit one that runs torch's ops as they come."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from nereid.devices.findings import Finding
from nereid.errors import StartupError
from nereid.model.network import Network
from nereid.ops.interface import Ops
from nereid.ops.reference import ReferenceOps
from nereid.ops.static import StaticOps
from nereid.settings import Settings

log = logging.getLogger(__name__)

GIB = 1 << 30

Function = TypeVar("Function", bound=Callable[..., Any])
Work = Callable[[], object]


class Profiler(Protocol):
    def start(self) -> None: ...
    def step(self) -> None: ...
    def stop(self) -> None: ...


class Device(ABC):
    kind = "cpu"
    collectives = "gloo"  # torch.distributed's backend
    graphs_hold_collectives = False
    compile_backend = "inductor"
    graph_modes: tuple[str, ...] = ("off", "compile")  # `--graphs auto` takes the first
    prefers_static_shapes = True
    splits_model_itself = False  # tensor parallelism needs no further processes
    has_fp8 = False
    prefers_bfloat16 = False  # even for a float16 checkpoint
    compiles_every_shape = False  # so work outside the buckets stalls whenever its shape is new
    converts_weights = False  # `prepare` gives them a form that only the vendor knows
    # Each entry is GiB of free memory, and a step's default sequences and prompt tokens from there.
    batch_limits: tuple[tuple[int, int, int], ...] = ()

    def __init__(self, settings: Settings, torch_device: torch.device) -> None:
        self.settings, self.torch = self._with_batch_limits(settings), torch_device
        self.findings: list[Finding] = []  # the results of the start-up checks
        self.replaced: set[str] = set()  # the ops, instruction sets or graphs that failed them
        self.replaced_by_other_ranks = 0
        self.graph_count = 0
        self.graphs = self.graph_modes[0] if settings.graphs == "auto" else settings.graphs
        if self.graphs not in self.graph_modes:
            raise StartupError(
                f"--graphs {self.graphs}: {self.kind} has {', '.join(self.graph_modes)}"
            )
        self.is_static = settings.shapes == "static" or (
            settings.shapes == "auto"
            and settings.kernels != "reference"
            and (self.prefers_static_shapes or self.graphs != "off")
        )
        if not self.is_static and settings.graphs not in ("auto", "off"):
            raise StartupError(f"--graphs {self.graphs} needs --shapes static")

    def _with_batch_limits(self, settings: Settings) -> Settings:
        free = self.free_bytes() if self.batch_limits else 0
        reached = [each for least, *each in self.batch_limits if free >= least * GIB]
        sequences, tokens = reached[-1] if reached else (None, None)
        return structs.replace(
            settings,
            max_batch_size=settings.max_batch_size or sequences,
            max_prefill_tokens=settings.max_prefill_tokens or tokens,
        )

    @property
    def name(self) -> str:
        return self.kind

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def used_bytes(self) -> int: ...

    def total_bytes(self) -> int:
        return self.free_bytes() + self.used_bytes()

    def usable_bytes(self, free: int) -> int:
        """How many of the `free` bytes the settings let this engine take."""
        if not (share := self.settings.total_memory_share):
            return int(free * self.settings.memory_share)
        total = self.total_bytes()
        if (usable := int(total * share) - self.used_bytes()) > free:
            raise StartupError(
                f"--total-memory-share, or --gpu-memory-utilization, asks for {share:g} of "
                f"{total / GIB:.1f} GiB, but {free / GIB:.1f} GiB is free: lower it"
            )
        return usable

    def ops(self, checkpoint_dtype: torch.dtype) -> Ops:
        if self.settings.kernels not in ("auto", "reference"):
            raise StartupError(
                f"the {self.settings.kernels} kernels cannot run: they are for a CPU, "
                "with dynamic shapes"
            )
        kind = StaticOps if self.is_static else ReferenceOps
        return kind(self.torch, self.dtype(checkpoint_dtype))

    def accepts(self, ops: Ops, findings: list[Finding]) -> bool:
        """Whether all checks passed. From now on, `ops` and `record` avoid whatever failed."""
        self.findings += findings
        faults = {finding.op: finding for finding in findings if finding.fault}
        for op, sizes, _, fault in faults.values():
            self.replaced.add(self.name_of_fault(ops, op))
            log.warning(
                "%s: %s (%s) failed its check: %s. A slower way takes its place; please "
                "report this, with the file that `nereid check` writes",
                *(ops.description, op, sizes, fault),
            )
        if "graphs" in faults:
            self.graphs = "off"  # those that exist stay, since a draft model's may be in use
        return not faults

    def name_of_fault(self, ops: Ops, op: str) -> str:
        """What is replaced if this op fails its check."""
        return op

    def dtype(self, checkpoint_dtype: torch.dtype) -> torch.dtype:
        name = self.settings.dtype
        if name == "auto" and self.prefers_bfloat16 and checkpoint_dtype == torch.float16:
            return torch.bfloat16
        return checkpoint_dtype if name == "auto" else getattr(torch, name)

    def sibling(self, index: int) -> "Device":
        """The device of its kind with this number, for the matrices that rules put there."""
        raise StartupError(f"a process can use only one {self.kind}")

    def prepare(self, network: Network) -> Network:
        """Makes any last change to the model, once it has loaded."""
        return network

    def finish(self) -> None:  # noqa: B027
        """Saves whatever the device has been gathering. Called whenever the engine falls idle."""

    def make_current(self) -> None:  # noqa: B027
        """Makes this the calling thread's device, since any thread may take a step."""

    def drop_graphs(self) -> None:  # noqa: B027
        """Frees the captured graphs. After this, nothing that `record` gave may be called."""

    def compile(self, function: Function) -> Function:
        """With `--graphs compile`, compiles a function that a step calls, such as one layer."""
        if self.graphs != "compile":
            return function
        # The default limits would run all but the first few buckets uncompiled.
        config = torch._dynamo.config
        config.recompile_limit = config.accumulated_recompile_limit = 1 << 20
        return torch.compile(function, backend=self._compiler(), dynamic=False)  # type: ignore[return-value]

    def _compiler(self) -> str | Callable[..., Any]:
        def counted(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
            self.graph_count += 1
            return torch._dynamo.lookup_backend(self.compile_backend)(graph, inputs)

        return counted

    def record(self, work: Work, ops: Ops) -> Work:
        """Does the work, perhaps more than once, and gives a faster way to do it again.

        The work reads and writes only buffers that outlive it.
        """
        work()
        return work

    def upload(self, target: Tensor, values: NDArray[Any]) -> None:
        """Queues a copy to the device after the earlier work, without waiting for that work."""
        target.copy_(torch.from_numpy(values))

    def download(self, source: Tensor) -> Callable[[], NDArray[Any]]:
        """Queues a copy to the host. Calling the result waits for it, but not for later work."""
        copy = source.clone()
        return lambda: copy.cpu().numpy()

    def profiler(self, name: str) -> Profiler:
        """A profiler that records the steps which the settings choose, in a file of this name."""
        return self._profiler_from(torch.profiler, name)

    def _profiler_from(self, module: Any, name: str) -> Profiler:
        settings, kinds = self.settings, {"CPU", self.kind.upper()}
        profiler: Profiler = module.profile(
            activities=[getattr(module.ProfilerActivity, kind) for kind in sorted(kinds)],
            schedule=module.schedule(
                wait=settings.profile_wait,
                warmup=settings.profile_warmup,
                active=settings.profile_steps,
                repeat=1,
            ),
            on_trace_ready=module.tensorboard_trace_handler(settings.profile_dir, name),
            record_shapes=settings.profile_shapes,
        )
        return profiler


def download_behind(source: Tensor, event: Any) -> Callable[[], NDArray[Any]]:
    """`Device.download`, for a vendor with events."""
    copy = source.to("cpu", non_blocking=True, copy=True)  # torch pins it
    event.record()

    def wait() -> NDArray[Any]:
        event.synchronize()
        return copy.numpy()

    return wait
