"""Gives a decoder the runner that its device wants."""

import gc
from dataclasses import replace
from functools import partial

from nereid.devices import Device
from nereid.engine.checks.graphs import check_graphs
from nereid.engine.memory import PoolSize
from nereid.engine.runners.base import Runner
from nereid.engine.runners.buckets import StepCapacity
from nereid.engine.runners.dynamic import DynamicRunner
from nereid.engine.runners.static import StaticRunner
from nereid.errors import StartupError
from nereid.model.decoder import Decoder
from nereid.model.lora.buffers import LoraBuffers
from nereid.model.network import Network


def make_runner(
    device: Device,
    decoder: Network,
    pool: PoolSize,
    taps: tuple[int, ...] = (),
    prompt_tokens: int | None = None,
    lora: LoraBuffers | None = None,
) -> Runner:
    state_count = pool.states if decoder.spec.cache.state_values else 0
    if not (device.is_static and isinstance(decoder, Decoder)):
        return DynamicRunner(decoder, pool.pages, taps, state_count, lora)
    capacity = StepCapacity.of(device.settings, decoder.spec.context_length, pool.pages)
    capacity = replace(capacity, prompt_tokens=prompt_tokens or capacity.prompt_tokens)
    make = partial(StaticRunner, device, decoder, capacity, taps, state_count, lora)
    runner = make()
    if device.graphs == "off" or not device.settings.check_kernels:
        return runner
    if device.accepts(decoder.ops, list(check_graphs(runner, decoder.spec, device.graphs))):
        return runner
    if device.settings.tensor_parallel > 1:
        # The other ranks may have passed, and would pair their collectives with the wrong ones.
        raise StartupError(
            "the graphs failed their check: with --tensor-parallel, add --graphs off"
        )
    del runner
    gc.collect()  # there is no room for two pools
    return make()
