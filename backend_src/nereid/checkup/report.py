"""Runs the checks one after another, and tells of each as it ends."""

import gc
import traceback
from collections.abc import Callable
from functools import partial

import torch
from msgspec import structs

from nereid.checkup import machine, speed
from nereid.checkup.generation import FAMILIES, check_family
from nereid.devices import Device, open_device
from nereid.devices.base import GIB
from nereid.devices.findings import Finding
from nereid.devices.nvidia_driver import unusable_gpu
from nereid.devices.tenstorrent import Tenstorrent
from nereid.engine.startup import start_engine
from nereid.errors import StartupError
from nereid.model.checkpoint import open_model
from nereid.settings import Settings

TOKENS_IN, TOKENS_OUT = 16, 64


class Checkup:
    def __init__(self, show: Callable[[str], object], record: Callable[[str], object]) -> None:
        """`record` gets every line, and `show` those worth reading at once."""
        self._show, self._record = show, record
        self.has_passed = True

    def run(self, settings: Settings, checks_own_model: bool) -> None:
        settings = structs.replace(
            settings, check_kernels=True, speculation="off", weight_cache="off"
        )
        for name, fact in machine.describe().items():
            self._say(f"{name}: {fact}")
        self._attempt("device", partial(self._device, settings, checks_own_model))
        self._say("Every check passed." if self.has_passed else "SOME CHECKS FAILED.")

    def _device(self, settings: Settings, checks_own_model: bool) -> None:
        device = open_device(settings)
        self._say(f"device: {device.name}, {device.free_bytes() / GIB:.1f} GiB free")
        if isinstance(device, Tenstorrent):
            raise StartupError("tt runs its vendor's model, which these checks cannot compare")
        if settings.device == "auto" and device.kind == "cpu" and (cause := unusable_gpu()):
            self.has_passed = False
            self._say(f"NVIDIA GPU: FAILED, so these checks are of the CPU: {cause}")
        self._say(f"ops: {device.ops(torch.bfloat16).description}")
        if checks_own_model:
            self._attempt(settings.model, partial(self._own_model, settings))
        for family in FAMILIES:
            self._attempt(family, partial(self._family, settings, family))
        self._attempt("speed", partial(self._speed, settings, device))

    def _attempt(self, title: str, check: Callable[[], None]) -> None:
        try:
            check()
        except Exception as cause:  # the later checks may still tell something
            self.has_passed = False
            self._say(f"{title}: FAILED with {type(cause).__name__}: {cause}")
            self._record(traceback.format_exc())
        gc.collect()

    def _own_model(self, settings: Settings) -> None:
        engine = start_engine(structs.replace(settings, warmup_seconds=0), open_model(settings))
        self._list(settings.model, engine.findings)

    def _family(self, settings: Settings, family: str) -> None:
        self._list(f"a small random {family}", check_family(settings, family))

    def _speed(self, settings: Settings, device: Device) -> None:
        free, is_cpu = device.free_bytes(), device.kind == "cpu"
        large, small, least = speed.SHAPES
        shape = least if is_cpu or free < 6 * GIB else small if free < 24 * GIB else large
        # The probe reads far more than any cache holds.
        probe = partial(speed.bandwidth, device.torch, min(free // 4, GIB if is_cpu else 4 * GIB))
        bandwidth = probe()
        settings = structs.replace(settings, model=shape, max_batch_size=1, kv_cache_tokens=1024)
        settings = structs.replace(settings, max_prefill_tokens=TOKENS_IN, max_buckets=8)
        model = speed.RandomLlama(settings, speed.llama_config(speed.SHAPES[shape]), device.torch)
        self._list(f"the shape of {shape}", model.engine.findings)
        rate = model.one_stream(TOKENS_IN, TOKENS_OUT, rounds=1 if is_cpu else 3)
        bytes_a_second = rate * model.bytes_for_a_token(TOKENS_IN + TOKENS_OUT // 2)
        del model
        gc.collect()
        bandwidth = max(bandwidth, probe())  # other programs can only have slowed a probe
        self._say(f"memory bandwidth: {bandwidth / 1e9:.0f} GB/s")
        self._say(f"one stream: {rate:.0f} tokens/s, {speed.share(bytes_a_second, bandwidth)}")

    def _list(self, title: str, findings: list[Finding]) -> None:
        faults = [finding for finding in findings if finding.fault]
        self.has_passed &= not faults
        self._say(f"{title}: {len(findings) - len(faults)} of {len(findings)} comparisons agree")
        for op, sizes, error, fault in findings:
            if fault:
                self._say(f"  {op} ({sizes}): FAILED, {fault}")
            else:
                self._record(f"  {op} ({sizes}): error {error:.1e}")

    def _say(self, line: str) -> None:
        self._show(line)
        self._record(line)
