"""Gives a decoder the runner that its device wants."""

from dataclasses import replace

from nereid.devices import Device
from nereid.engine.runners.base import Runner
from nereid.engine.runners.buckets import Capacity
from nereid.engine.runners.dynamic import DynamicRunner
from nereid.engine.runners.static import StaticRunner
from nereid.model.decoder import Decoder
from nereid.model.network import Network


def make_runner(
    device: Device,
    decoder: Network,
    page_count: int,
    taps: tuple[int, ...] = (),
    prompt_tokens: int | None = None,
) -> Runner:
    if not (device.is_static and isinstance(decoder, Decoder)):
        return DynamicRunner(decoder, page_count, taps)
    capacity = Capacity.of(device.settings, decoder.spec.context_length, page_count)
    capacity = replace(capacity, prompt_tokens=prompt_tokens or capacity.prompt_tokens)
    return StaticRunner(device, decoder, capacity, taps)
