"""Sizes the pools of KV pages and recurrent states, or says why the device is too small."""

from typing import NamedTuple

from nereid.devices import Device
from nereid.devices.base import GIB
from nereid.engine.runners.buckets import FREE_ROWS, StepCapacity
from nereid.errors import StartupError
from nereid.model.cache_layout import CacheLayout, FixedState
from nereid.model.layers.attention import AttentionSpec
from nereid.model.layers.latent_attention import LatentAttentionSpec
from nereid.model.shard import WHOLE, Shard
from nereid.model.spec import DecoderSpec
from nereid.ops.interface import PAGE_SIZE, Ops
from nereid.ops.static import SCORES_AT_ONCE
from nereid.options import MAX_SEQUENCES

# A CPU shares its memory with other programs, and is too slow to use a large pool.
CPU_POOL_BYTES = 2 * GIB
# Static attention in plain torch gathers up to a layer's whole pool, and copies that twice.
GATHERED_LAYERS = 3
SCORE_BYTES = 12  # an attention score in plain torch, with its temporary copies
INT8_KV_BYTES = 1.07  # one int8 value, and its share of its head's scale
STATES_SHARE = 0.5  # recurrent states take at most this share of the caches' memory
STATES_A_SEQUENCE = 4  # a sequence's own state, and room for snapshots and drafts


class PoolSize(NamedTuple):
    pages: int
    states: int = 0  # for a model with recurrent layers


class DrafterFootprint(NamedTuple):
    """What a drafter will put on the device."""

    parameters: int = 0
    # Set if the drafter has a cache. That holds as many tokens and states as the model's.
    spec: DecoderSpec | None = None


NO_DRAFTER = DrafterFootprint()


def pool_size(
    device: Device,
    ops: Ops,
    spec: DecoderSpec,
    weight_bytes: int,
    drafter: DrafterFootprint = NO_DRAFTER,
    shard: Shard = WHOLE,
) -> PoolSize:
    """Sizes the pools from the free memory, so call it before any weights are loaded."""
    settings, free, layout = device.settings, device.free_bytes(), spec.cache_of(shard)
    weight_bytes += drafter.parameters * ops.dtype.itemsize
    layouts = [layout, *([drafter.spec.cache] if drafter.spec else [])]
    token_bytes = sum(_token_bytes(each, ops) for each in layouts)
    if spec.mtp:  # its layer's pages, and a hidden state in float32 for each
        caches = [spec.mtp.layer.cache(WHOLE)]
        token_bytes += _token_bytes(CacheLayout(caches, caches), ops)
        token_bytes += 4 * spec.hidden_size // PAGE_SIZE
    state_bytes = 4 * sum(each.state_values for each in layouts)
    is_cpu = ops.device.type == "cpu"
    if is_cpu:
        budget = (free - weight_bytes) // 2
    else:
        working_bytes = _working_bytes(device, ops, spec, shard)
        budget = device.usable_bytes(free) - weight_bytes - working_bytes

    states = 0
    if state_bytes:
        room = min(budget * STATES_SHARE, CPU_POOL_BYTES if is_cpu else budget)
        enough = STATES_A_SEQUENCE * max(settings.batch_size, MAX_SEQUENCES)
        states = settings.recurrent_states or max(1, min(int(room / state_bytes), enough))
    states_bytes = (states + 1) * state_bytes

    tokens = settings.kv_cache_tokens
    if tokens is None:
        enough = settings.batch_size * (spec.context_length + -spec.context_length % PAGE_SIZE)
        gathered = 0
        if is_cpu:
            usual = CPU_POOL_BYTES // _token_bytes(layout, ops)
            enough = min(enough, max(usual, spec.context_length))
        elif ops.layout == "grid":
            layer_values = layout.widest_layer_values * len(layout.tables)
            gathered = int(GATHERED_LAYERS * layer_values * _value_bytes(ops))
        tokens = max(PAGE_SIZE, min((budget - states_bytes) // (token_bytes + gathered), enough))

    if weight_bytes + tokens * token_bytes + states_bytes > free:
        with_states = f", {states} recurrent states {states_bytes / GIB:.1f} GiB" if states else ""
        counting = ", counting the drafter's" if drafter.parameters else ""
        if spec.mtp:
            counting = ", counting the MTP layer's, which --speculation ngram leaves out"
        flags = "--kv-cache-tokens" + " or --recurrent-states," * bool(states)
        raise StartupError(
            f"too little memory on {ops.device}: the weights need {weight_bytes / GIB:.1f} GiB"
            f"{with_states} and a KV pool of {tokens} tokens {tokens * token_bytes / GIB:.1f} GiB"
            f"{counting}, but {free / GIB:.1f} GiB is free; lower {flags} or choose a smaller model"
        )
    return PoolSize(tokens // PAGE_SIZE * len(layout.tables), states)


def _value_bytes(ops: Ops) -> float:
    return INT8_KV_BYTES if ops.int8_kv else ops.dtype.itemsize


def _token_bytes(layout: CacheLayout, ops: Ops) -> int:
    """One token's KV bytes, at least 1. Every table's pages are as large as the largest's."""
    return max(1, int(layout.slot_values * len(layout.tables) * _value_bytes(ops)))


def _working_bytes(device: Device, ops: Ops, spec: DecoderSpec, shard: Shard) -> int:
    """Estimates the memory that the largest step needs for activations and sampling."""
    capacity, hidden = StepCapacity.of(device.settings, spec.context_length, 1), spec.hidden_size
    # A row's values inside a sublayer are about as many as its matrices have rows.
    widest = max(each.products(hidden) for each in spec.sublayers) // hidden // shard.count
    activations = capacity.rows * (widest + 8 * hidden) * ops.dtype.itemsize
    if ops.layout == "grid":
        attentions = (
            a for a in spec.sublayers if isinstance(a, AttentionSpec | LatentAttentionSpec)
        )
        heads = -(-max((each.heads for each in attentions), default=0) // shard.count)
        activations += SCORE_BYTES * min(
            capacity.rows * heads * spec.context_length, SCORES_AT_ONCE
        )
        # A pass holds three copies of one layer's state for each row that may write one.
        caches = (layer.cache(shard) for layer in spec.layers)
        state = max((each.values for each in caches if isinstance(each, FixedState)), default=0)
        activations += 4 * state * 3 * max(capacity.sequences, FREE_ROWS)
    vocab_size = 1 if shard.rank else spec.vocab_size
    # Graphs keep memory of their own, beside that of the run which precedes their capture.
    return 2 * (activations + 4 * ops.sampling.working_rows * capacity.sequences * vocab_size)
