"""Paged attention kernels, which share a batch's spans out among a grid of fixed size.

A short span (a decoding row, a small draft) has too few queries to fill the GPU, so its context is
split into parts, which a second kernel merges. A long span is cut into tiles of queries.

Either way, span s owns the programs from s + offset // unit on, where the offset counts the pages
or the queries before it. That gives each span one program, and more in proportion to its size.
"""

import triton
import triton.language as tl

from nereid.ops.cuda.overlap import Overlapping, wait_for_inputs
from nereid.ops.cuda.pool import PAGE_SIZE
from nereid.ops.cuda.softmax import NO_PEAK, attend_tile

MOST_PARTS = tl.constexpr(64)
FEWEST_PAGES = tl.constexpr(4)  # a smaller part is not worth a program
SPANS_AT_ONCE = tl.constexpr(256)
SPAN_FIELDS = tl.constexpr(6)
FIRST_ROW, ROWS, CACHED, FIRST_PAGE = (tl.constexpr(field) for field in range(4))


@Overlapping
@triton.jit(do_not_specialize=["count"])
def attend_long(
    inputs: tl.tuple, spans: tl.tensor, count: tl.tensor, target: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Grid: spans + queries of a kv head // tile, kv heads."""
    wait_for_inputs()
    index = _owner(spans + FIRST_ROW, count, SHAPE.group, SHAPE.tile)
    span = spans + index * SPAN_FIELDS
    first_row, rows = tl.load(span + FIRST_ROW), tl.load(span + ROWS)
    tile = tl.program_id(0) - index - first_row * SHAPE.group // SHAPE.tile
    if (rows <= SHAPE.short_rows) | (tile * SHAPE.tile >= rows * SHAPE.group):
        return
    own_rows, heads, sums, _, totals = attend_tile(inputs, span, tile, 0, 1, SHAPE)
    dims = tl.arange(0, SHAPE.dim_block)[None, :]
    at = ((first_row + own_rows).to(tl.int64) * SHAPE.heads + heads)[:, None] * SHAPE.dim + dims
    tl.store(target + at, sums / totals[:, None], (own_rows < rows)[:, None] & (dims < SHAPE.dim))


@Overlapping
@triton.jit(do_not_specialize=["count"])
def attend_short(
    inputs: tl.tuple,
    spans: tl.tensor,
    count: tl.tensor,
    part_sums: tl.tensor,  # [programs, short rows, heads, dim]
    part_weights: tl.tensor,  # [programs, short rows, heads, 2]: the peak and the total
    SHAPE: tl.constexpr,
) -> None:
    """Grid: spans + the most further parts, kv heads, tiles of a short span."""
    wait_for_inputs()
    unit = _pages_in_a_part(spans, count)
    index = _owner(spans + FIRST_PAGE, count, 1, unit)
    span = spans + index * SPAN_FIELDS
    first_part, parts = _parts(span, index, unit)
    rows, part, tile = tl.load(span + ROWS), tl.program_id(0) - first_part, tl.program_id(2)
    if (rows > SHAPE.short_rows) | (part >= parts) | (tile * SHAPE.tile >= rows * SHAPE.group):
        return
    own_rows, heads, sums, peaks, totals = attend_tile(inputs, span, tile, part, parts, SHAPE)
    at = (tl.program_id(0).to(tl.int64) * SHAPE.short_rows + own_rows) * SHAPE.heads + heads
    dims, is_real = tl.arange(0, SHAPE.dim_block)[None, :], own_rows < rows
    tl.store(
        part_sums + at[:, None] * SHAPE.dim + dims, sums, is_real[:, None] & (dims < SHAPE.dim)
    )
    tl.store(part_weights + 2 * at, peaks, is_real)
    tl.store(part_weights + 2 * at + 1, totals, is_real)


@Overlapping
@triton.jit(do_not_specialize=["count"])
def merge_parts(
    spans: tl.tensor,
    count: tl.tensor,
    part_sums: tl.tensor,
    part_weights: tl.tensor,
    target: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Grid: spans, heads."""
    wait_for_inputs()
    index, head = tl.program_id(0), tl.program_id(1)
    span = spans + index * SPAN_FIELDS
    first_part, parts = _parts(span, index, _pages_in_a_part(spans, count))
    first_row, rows = tl.load(span + FIRST_ROW).to(tl.int64), tl.load(span + ROWS)
    dims = tl.arange(0, SHAPE.dim_block)
    for row in range(tl.where(rows <= SHAPE.short_rows, rows, 0)):
        merged = tl.zeros((SHAPE.dim_block,), tl.float32)
        peak, total = tl.full((), NO_PEAK, tl.float32), tl.zeros((), tl.float32)
        for base in range(0, parts, 16):
            some = base + tl.arange(0, 16)
            at = ((first_part + some).to(tl.int64) * SHAPE.short_rows + row) * SHAPE.heads + head
            peaks = tl.load(part_weights + 2 * at, some < parts, NO_PEAK)
            totals = tl.load(part_weights + 2 * at + 1, some < parts, 0.0)
            is_read = (some < parts)[:, None] & (dims < SHAPE.dim)[None, :]
            sums = tl.load(part_sums + at[:, None] * SHAPE.dim + dims[None, :], is_read, 0.0)
            new_peak = tl.maximum(peak, tl.max(peaks))
            scales, decay = tl.exp(peaks - new_peak), tl.exp(peak - new_peak)
            merged = merged * decay + tl.sum(sums * scales[:, None], 0)
            peak, total = new_peak, total * decay + tl.sum(totals * scales)
        target_at = ((first_row + row) * SHAPE.heads + head) * SHAPE.dim + dims
        tl.store(target + target_at, merged / total, dims < SHAPE.dim)


@triton.jit
def _owner(offsets: tl.tensor, count: tl.tensor, scale: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """The last span that begins at or before this program. A scan waits less than a bisection."""
    begun = 0
    for base in range(0, count, SPANS_AT_ONCE):
        indices = base + tl.arange(0, SPANS_AT_ONCE)
        before = tl.load(offsets + indices * SPAN_FIELDS, indices < count, 0)
        firsts = indices + before * scale // unit
        begun += tl.sum(((indices < count) & (firsts <= tl.program_id(0))).to(tl.int32))
    return begun - 1


@triton.jit
def _pages_in_a_part(spans: tl.tensor, count: tl.tensor) -> tl.tensor:
    all_pages = _end_page(spans + (count - 1) * SPAN_FIELDS)
    return tl.maximum(tl.cdiv(all_pages, MOST_PARTS - 1), FEWEST_PAGES)


@triton.jit
def _parts(span: tl.tensor, index: tl.tensor, unit: tl.tensor) -> tl.tuple:
    """The span's first program, and how many it has."""
    before = tl.load(span + FIRST_PAGE) // unit
    return index + before, 1 + _end_page(span) // unit - before


@triton.jit
def _end_page(span: tl.tensor) -> tl.tensor:
    length = tl.load(span + CACHED) + tl.load(span + ROWS)
    return tl.load(span + FIRST_PAGE) + tl.cdiv(length, PAGE_SIZE)
