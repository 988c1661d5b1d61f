"""The step trace and the profiler's window."""

import json
import time
from pathlib import Path

from nereid.devices.base import Device
from nereid.engine.runners.base import ShapeStats
from nereid.engine.sequence import Segment
from nereid.errors import StartupError


class StepMonitor:
    def __init__(self, device: Device, replica: int = 0, rank: int = 0) -> None:
        self.device, settings = device, device.settings
        self._who = {"replica": replica, "rank": rank}
        self._steps = 0
        self._trace = self._profiler = None
        try:
            if settings.step_trace:
                # Each line is appended whole, so that replicas and ranks can share the file.
                self._trace = Path(settings.step_trace).open("ab", buffering=0)  # noqa: SIM115
            if settings.profile_steps and str(rank) in settings.profile_ranks.split(","):
                Path(settings.profile_dir).mkdir(parents=True, exist_ok=True)
                self._profiler = device.profiler(f"replica{replica}-rank{rank}")
        except OSError as cause:
            raise StartupError(f"cannot write {cause.filename}: {cause.strerror}") from None
        self._window_end = settings.profile_wait + settings.profile_warmup + settings.profile_steps

    def before_step(self) -> None:
        self.device.make_current()
        if self._profiler and not self._steps:
            self._profiler.start()

    def note_idle(self) -> None:
        self.device.finish()

    def after_step(self, segments: list[Segment], shape_stats: ShapeStats) -> None:
        """Called once a step has been launched. The device may still be running it."""
        self._steps += 1
        if self._profiler:
            self._profiler.step()
            if self._steps == self._window_end:
                self._profiler.stop()
                self._profiler = None
        if self._trace:
            phases = {_phase(segment) for segment in segments}
            line = self._who | {
                "step": self._steps,
                "time": round(time.time(), 6),
                "phase": "+".join(sorted(phases)),
                "sequences": len(segments),
                "tokens": sum(len(segment.tokens) for segment in segments),
                "ahead": any(segment.tokens[-1] < 0 for segment in segments),
                "buckets": shape_stats.buckets,
                "padding": shape_stats.padding,
                "memory_bytes": self.device.used_bytes(),
                "graphs": self.device.graph_count,
            }
            self._trace.write(json.dumps(line).encode() + b"\n")


def _phase(segment: Segment) -> str:
    if len(segment.tokens) - len(segment.parents) > 1 or not segment.cached:
        return "prefill"
    return "verify" if segment.parents else "decode"
