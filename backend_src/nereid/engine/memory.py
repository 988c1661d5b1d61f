"""Sizes the KV pool, or says why the device cannot hold the model."""

from nereid.devices import Device
from nereid.engine.runners.buckets import Capacity
from nereid.errors import StartupError
from nereid.model.network import Network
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


def pool_pages(device: Device, ops: Ops, spec: DecoderSpec, weight_bytes: int) -> int:
    """To be asked before the weights are loaded."""
    settings, free = device.settings, device.free_bytes()
    token_bytes = page_bytes(spec, ops) * len(spec.tables) // PAGE_SIZE
    tokens = settings.kv_cache_tokens
    if tokens is None:
        if ops.device.type == "cpu":
            enough = max(CPU_POOL_BYTES // token_bytes, spec.context_length)
            tokens = min((free - weight_bytes) // 2 // token_bytes, enough)
        else:
            left = free * settings.memory_share - weight_bytes - _working_bytes(device, ops, spec)
            copies = 1 + (ops.layout == "grid") * GATHERED_LAYERS / spec.layers_a_table
            tokens = int(left / (token_bytes * copies))
        whole_context = spec.context_length + -spec.context_length % PAGE_SIZE
        tokens = max(PAGE_SIZE, min(tokens, settings.max_batch_size * whole_context))
    if weight_bytes + tokens * token_bytes > free:
        raise StartupError(
            f"too little memory on {ops.device}: the weights need {weight_bytes / GIB:.1f} GiB and "
            f"a KV pool of {tokens} tokens {tokens * token_bytes / GIB:.1f} GiB, but "
            f"{free / GIB:.1f} GiB is free; lower --kv-cache-tokens or choose a smaller model"
        )
    return tokens // PAGE_SIZE * len(spec.tables)


def draft_pages(
    device: Device, target: Network, pages: int, spec: DecoderSpec, parameters: int
) -> int:
    """As many as the model's own, which are not yet allocated, if half of the rest holds them."""
    ops = target.ops
    promised = pages * page_bytes(target.spec, ops) + _working_bytes(device, ops, target.spec)
    left = device.free_bytes() - promised - parameters * ops.dtype.itemsize
    wanted = pages // len(target.spec.tables) * len(spec.tables)
    if (affordable := left // 2 // page_bytes(spec, ops)) < 1:
        raise StartupError(
            "too little memory is left for it; lower --memory-share or --kv-cache-tokens"
        )
    return min(wanted, affordable)


def page_bytes(spec: DecoderSpec, ops: Ops) -> int:
    values = PAGE_SIZE * spec.kv_values_per_token // len(spec.layers) * spec.layers_a_table
    return int(values * (INT8_KV_BYTES if ops.int8_kv else ops.dtype.itemsize))


def _working_bytes(device: Device, ops: Ops, spec: DecoderSpec) -> int:
    capacity = Capacity.of(device.settings, spec.context_length, 1)
    activations = capacity.rows * (3 * spec.mlp_size + 8 * spec.hidden_size) * ops.dtype.itemsize
    if ops.layout == "grid":
        scores = capacity.rows * spec.heads * spec.context_length
        activations += SCORE_BYTES * min(scores, SCORES_AT_ONCE)
    # Graphs keep memory of their own, beside that of the run which precedes their capture.
    return 2 * (activations + 4 * SAMPLING_ROWS * capacity.sequences * spec.vocab_size)
