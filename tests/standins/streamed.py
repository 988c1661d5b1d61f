"""torch.cuda, torch.xpu and torch_npu.npu on the CPU.

torch's own two hold every call to their real signatures. NPU's are those of torch-npu 2.14.
"""

import inspect
import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch

from nereid.devices.streamed import Streamed
from standins.graphs import Tape


class Vendor:
    def __init__(self, count=1, free=1 << 30, has_bfloat16=True):
        self.count, self.free, self.has_bfloat16 = count, free, has_bfloat16
        self.current = self.on_stream = self.capturing = None
        self.pools, self.replays, self.waits = set(), 0, 0
        vendor = self

        class Graph:
            def capture_begin(self, pool=None):
                assert vendor.on_stream, "a capture cannot be on the default stream"
                assert not vendor.capturing
                vendor.pools.add(pool)
                self.tape = vendor.capturing = Tape().__enter__()

            def capture_end(self):
                vendor.capturing = self.tape.__exit__(None, None, None)

            def replay(self):
                vendor.replays += 1
                self.tape.replay()

            def reset(self):
                del self.tape

        class Event:
            def record(self):
                self.is_recorded = True

            def synchronize(self):
                assert self.is_recorded
                vendor.waits += 1

        self.graph, self.Event, self.Stream = Graph, Event, object

    def is_available(self):
        return self.count > 0

    def device_count(self):
        return self.count

    def set_device(self, device):
        assert device < self.count
        self.current = device

    def is_bf16_supported(self, including_emulation=True):
        """An older card emulates it, slowly."""
        return self.has_bfloat16 or including_emulation

    def mem_get_info(self, device=None):
        return self.free, 2 * self.free

    def memory_allocated(self, device=None):
        return 12345

    def empty_cache(self):
        assert not self.capturing

    def synchronize(self, device=None):
        assert not self.capturing

    def graph_pool_handle(self):
        return (0, 1)

    @contextmanager
    def stream(self, stream):
        self.on_stream = stream
        yield
        self.on_stream = None


def install(monkeypatch, kind, **details):
    vendor = Vendor(**details)
    calls = {n: getattr(vendor, n) for n in vars(Vendor) if not n.startswith("_")}
    calls |= {"Event": vendor.Event, "Stream": object, f"{kind.upper()}Graph": vendor.graph}
    if kind == "npu":
        package = ModuleType("torch_npu")
        package.npu = SimpleNamespace(**calls)
        package.profiler = SimpleNamespace(**vars(torch.profiler))
        package.profiler.ProfilerActivity = SimpleNamespace(CPU="cpu", NPU="npu")
        package.profiler.profile = _npu_profile
        monkeypatch.setitem(sys.modules, "torch_npu", package)
    else:
        real = getattr(torch, kind)
        # An old card, because the kernels of newer ones are tested under their interpreter.
        calls["get_device_capability"] = lambda: (7, 5)
        for name in ("capture_begin", "capture_end", "replay", "reset"):
            method = getattr(getattr(real, f"{kind.upper()}Graph"), name)
            setattr(vendor.graph, name, _checked(getattr(vendor.graph, name), method))
        module = SimpleNamespace(**{n: _checked(c, getattr(real, n)) for n, c in calls.items()})
        usual = Streamed.module.__func__
        replacement = classmethod(lambda cls: module if cls.kind == kind else usual(cls))
        monkeypatch.setattr(Streamed, "module", replacement)
    monkeypatch.setattr(Streamed, "locate", lambda self, index: torch.device("cpu"))
    monkeypatch.setattr(Streamed, "pinned", lambda self, values: values.clone())
    return vendor


def _checked(call, real):
    if inspect.isclass(call):
        return call

    def checked(*args, **kwargs):
        inspect.signature(real).bind(*args, **kwargs)
        return call(*args, **kwargs)

    return checked


def _npu_profile(*, activities, schedule, on_trace_ready, record_shapes):
    assert set(activities) == {"cpu", "npu"}
    return torch.profiler.profile(
        schedule=schedule, on_trace_ready=on_trace_ready, record_shapes=record_shapes
    )
