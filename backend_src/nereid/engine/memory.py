"""Sizes the KV pools, or says why the device cannot hold the model and its drafter."""

from typing import NamedTuple

from nereid.devices import Device
from nereid.engine.runners.buckets import Capacity
from nereid.errors import StartupError
from nereid.model.spec import DecoderSpec
from nereid.ops.interface import PAGE_SIZE, Ops
from nereid.ops.static import SCORES_AT_ONCE

GIB = 1 << 30
# A CPU shares its memory with other programs, and is too slow to use a large pool.
CPU_POOL_BYTES = 2 * GIB
# Float32 rows as wide as the vocabulary that sampling one token can hold at once.
SAMPLING_ROWS = 12
# Static attention in plain torch gathers up to a layer's whole pool, and copies that twice.
GATHERED_LAYERS = 3
SCORE_BYTES = 12  # an attention score in plain torch, with its temporary copies
INT8_KV_BYTES = 1.07  # a value, and its share of a scale


class Footprint(NamedTuple):
    """What a drafter will put on the device."""

    parameters: int = 0
    # If it has a KV pool, which holds as many tokens as the model's.
    spec: DecoderSpec | None = None


NO_DRAFTER = Footprint()


def pool_pages(
    device: Device, ops: Ops, spec: DecoderSpec, weight_bytes: int, drafter: Footprint = NO_DRAFTER
) -> int:
    """To be asked before any weights are loaded."""
    settings, free = device.settings, device.free_bytes()
    weight_bytes += drafter.parameters * ops.dtype.itemsize
    own_bytes = _token_bytes(spec, ops)
    token_bytes = own_bytes + (_token_bytes(drafter.spec, ops) if drafter.spec else 0)
    tokens = settings.kv_cache_tokens
    if tokens is None:
        if ops.device.type == "cpu":
            enough = max(CPU_POOL_BYTES // own_bytes, spec.context_length)
            tokens = min((free - weight_bytes) // 2 // token_bytes, enough)
        else:
            left = free * settings.memory_share - weight_bytes - _working_bytes(device, ops, spec)
            gathered = (ops.layout == "grid") * own_bytes * GATHERED_LAYERS / spec.layers_a_table
            tokens = int(left / (token_bytes + gathered))
        whole_context = spec.context_length + -spec.context_length % PAGE_SIZE
        tokens = max(PAGE_SIZE, min(tokens, settings.max_batch_size * whole_context))
    if weight_bytes + tokens * token_bytes > free:
        counting = ", counting the drafter's" if drafter.parameters else ""
        raise StartupError(
            f"too little memory on {ops.device}: the weights need {weight_bytes / GIB:.1f} GiB and "
            f"a KV pool of {tokens} tokens {tokens * token_bytes / GIB:.1f} GiB{counting}, but "
            f"{free / GIB:.1f} GiB is free; lower --kv-cache-tokens or choose a smaller model"
        )
    return tokens // PAGE_SIZE * len(spec.tables)


def _token_bytes(spec: DecoderSpec, ops: Ops) -> int:
    """A table with fewer layers than the others still takes whole pages."""
    values = spec.kv_values_per_token // len(spec.layers) * spec.layers_a_table * len(spec.tables)
    return int(values * (INT8_KV_BYTES if ops.int8_kv else ops.dtype.itemsize))


def _working_bytes(device: Device, ops: Ops, spec: DecoderSpec) -> int:
    capacity = Capacity.of(device.settings, spec.context_length, 1)
    activations = capacity.rows * (3 * spec.mlp_size + 8 * spec.hidden_size) * ops.dtype.itemsize
    if ops.layout == "grid":
        scores = capacity.rows * spec.heads * spec.context_length
        activations += SCORE_BYTES * min(scores, SCORES_AT_ONCE)
    # Graphs keep memory of their own, beside that of the run which precedes their capture.
    return 2 * (activations + 4 * SAMPLING_ROWS * capacity.sequences * spec.vocab_size)
