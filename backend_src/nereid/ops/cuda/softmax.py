"""The core of the attention kernels: one tile of queries against a range of paged keys.

A span's queries for one kv head are numbered row * GROUP + member of the group, and a tile is a
run of those numbers. So each key is loaded once for a whole group, whatever the group's size.

A latent key is taken in two pieces, because blocks are powers of two: its value, and the rest.
"""

import triton
import triton.language as tl

from nereid.ops.cuda.pool import PAGE_SIZE, read

# Finite, so that a query that has seen no key yet does not compute inf - inf.
NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def attend_tile(
    inputs: tl.tuple,
    span: tl.tensor,
    tile: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Covers one of `parts` equal shares of the keys that the tile can see.

    For each query: its row in the span, its head, the weighted sum of values, the peak score, and
    the sum of weights. Weights are relative to the peak.
    """
    first_row, rows, cached = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    table, trunk = inputs.pages + tl.load(span + 3), tl.load(span + 4)
    numbers = tile * SHAPE.tile + tl.arange(0, SHAPE.tile)
    heads = tl.program_id(1) * SHAPE.group + numbers % SHAPE.group
    # Queries past the span's end repeat its last row, so that they need no mask.
    own_rows = tl.minimum(numbers // SHAPE.group, rows - 1)
    batch_rows, own_slots = (first_row + own_rows).to(tl.int64), cached + own_rows

    dims = tl.arange(0, SHAPE.dim_block)[None, :]
    query_at = (batch_rows * SHAPE.heads + heads)[:, None] * (SHAPE.dim + SHAPE.rest)
    queries = tl.load(inputs.queries + query_at + dims, dims < SHAPE.dim, 0.0)
    if SHAPE.rest > 0:
        rest = SHAPE.dim + tl.arange(0, SHAPE.rest_block)[None, :]
        query_rests = tl.load(inputs.queries + query_at + rest, rest < SHAPE.dim + SHAPE.rest, 0.0)
    low = tl.load(inputs.ancestors + 2 * batch_rows).to(tl.uint32).to(tl.uint64)
    high = tl.load(inputs.ancestors + 2 * batch_rows + 1).to(tl.uint32).to(tl.uint64)
    ancestors = high << 32 | low
    positions = tl.where(own_slots < trunk, own_slots, trunk - 1 + _bit_count(ancestors))

    start, end = 0, tl.max(own_slots) + 1
    if inputs.ahead is not None:
        ahead = tl.load(inputs.ahead + batch_rows)
        end = tl.max(own_slots + ahead) + 1
    if SHAPE.window > 0:
        start = tl.maximum(tl.min(positions) - SHAPE.window + 1, 0)
    share = tl.cdiv(end - start, parts * SHAPE.step) * SHAPE.step
    start += part * share
    end = tl.minimum(end, start + share)

    sums = tl.zeros((SHAPE.tile, SHAPE.dim_block), tl.float32)
    peaks = tl.full((SHAPE.tile,), NO_PEAK, tl.float32)
    totals = tl.zeros((SHAPE.tile,), tl.float32)
    if inputs.sinks is not None:
        # A sink is a first key, whose value is zero. Only one part of the context may count it.
        sinks = tl.maximum(tl.load(inputs.sinks + heads), NO_PEAK)
        peaks, totals = tl.where(part == 0, sinks, peaks), tl.where(part == 0, 1.0, totals)
    # Two loops, so that the long one, over the trunk, has no bits to test.
    for in_tree in tl.static_range(2):
        first = tl.maximum(start, trunk) if in_tree else start
        last = end if in_tree else tl.minimum(end, trunk)
        for base in tl.range(first, last, SHAPE.step, num_stages=1 if in_tree else SHAPE.stages):
            slots = base + tl.arange(0, SHAPE.step)
            at = tl.load(table + slots // PAGE_SIZE, slots < last, 0), slots, slots < last
            keys = read(inputs.key_pool, *at, dims, SHAPE.dim, SHAPE).to(queries.dtype)
            values = keys
            if inputs.value_pool is not None:
                values = read(inputs.value_pool, *at, dims, SHAPE.dim, SHAPE).to(queries.dtype)
            if in_tree:
                # What is left of a path after a node is as long as the distance to that node.
                onward = ancestors[:, None] >> ((slots - trunk) & 63).to(tl.uint64)[None, :]
                is_seen, distances = (onward & 1) == 1, _bit_count(onward) - 1
            else:
                distances = positions[:, None] - slots[None, :]
                is_seen = distances >= 0
                if inputs.ahead is not None:
                    is_seen = distances >= -ahead[:, None]
            is_seen &= (slots < last)[None, :]
            if SHAPE.window > 0:
                is_seen &= distances < SHAPE.window

            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            if SHAPE.rest > 0:
                key_rests = read(inputs.key_pool, *at, rest, SHAPE.dim + SHAPE.rest, SHAPE)
                key_rests = tl.trans(key_rests.to(queries.dtype))
                scores = tl.dot(query_rests, key_rests, scores, input_precision="ieee")
            scores *= inputs.scale
            if SHAPE.softcap > 0:
                scores = SHAPE.softcap * (2 * tl.sigmoid(scores * (2 / SHAPE.softcap)) - 1)
            if inputs.slopes is not None:
                scores -= tl.load(inputs.slopes + heads)[:, None] * distances
            scores = tl.where(is_seen, scores, float("-inf"))

            new_peaks = tl.maximum(peaks, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_peaks[:, None]), tl.exp(peaks - new_peaks)
            sums *= decay[:, None]
            sums = tl.dot(weights.to(values.dtype), values, sums, input_precision="ieee")
            peaks, totals = new_peaks, totals * decay + tl.sum(weights, 1)
    return numbers // SHAPE.group, heads, sums, peaks, totals


@triton.jit
def _bit_count(bits: tl.tensor) -> tl.tensor:
    """Counts the set bits of uint64 by arithmetic, because the interpreter has no `popc`."""
    bits -= (bits >> 1) & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F
    return ((bits * 0x0101010101010101) >> 56).to(tl.int32)
