"""Adapters' low-rank products: two launches for a matrix, however many modules it stacks.

A program takes one slot's rows out of a tile of rows, and leaves at once if there are none. So the
rows need no sorting, and decoding reads each adapter once.
"""

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from nereid.ops import interface
from nereid.ops.cuda.launching import clamp, constant
from nereid.ops.interface import LowRank

RANK_UNIT = tl.constexpr(interface.RANK_UNIT)
FEW_ROWS = 64


class LowRankShape(NamedTuple):
    """What the two kernels are compiled for."""

    inputs: int
    outputs: int
    slots: int
    rank: int  # the most that a slot holds
    parts: int
    second_start: int  # the column at which the second part begins, or else the end
    third_start: int
    alignment: int  # it divides every part's width
    rows: int  # in a program
    step: int  # inputs that `shrink` takes at once
    splits: int  # of the depth, each summed by a program of its own
    columns: int  # in a program of `expand`


def with_low_rank(
    multiply: Callable[[], Tensor], x: Tensor, low_rank: LowRank, slots: Tensor
) -> Tensor:
    """Adds the adapters' terms to what `multiply` gives, which runs beside the first kernel."""
    if not len(x):
        return multiply()
    x, shape = x.contiguous(), _shape(x, low_rank)
    tiles, chosen = cdiv(len(x), shape.rows) * shape.slots, (slots, low_rank.ranks, len(x))
    sums = x.new_empty(len(x), shape.parts, shape.splits, shape.rank, dtype=torch.float32)
    # While decoding, `shrink` is bound by latency and fills few multiprocessors.
    side = _side_stream(x.device) if x.is_cuda else None
    if side:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.StreamContext(side):
        grid = tiles, shape.parts * shape.rank // RANK_UNIT.value, shape.splits
        shrink[grid](x, low_rank.down, sums, *chosen, constant(shape))
    product = multiply().contiguous()
    if side:
        torch.cuda.current_stream().wait_stream(side)
    grid = tiles, shape.parts, cdiv(max(low_rank.widths), shape.columns)
    expand[grid](sums, low_rank.up, product, *chosen, constant(shape))
    return product


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


def _shape(x: Tensor, low_rank: LowRank) -> LowRankShape:
    (slots, rank, outputs), widths, inputs = low_rank.up.shape, low_rank.widths, x.shape[1]
    assert len(widths) <= 3
    second_start, third_start, *_ = *accumulate(widths), outputs
    if len(x) <= FEW_ROWS:
        rows, step, splits, columns = 16, 256, clamp(inputs // 512, 1, 8), 256
    else:
        rows, step, splits, columns = 64, 128, clamp(inputs // 1024, 1, 4), 128
    if x.dtype == torch.float32:  # which uses no tensor cores, and so many more registers
        step, columns = 32, 64
    return LowRankShape(
        *(inputs, outputs, slots, rank, len(widths), second_start, third_start, gcd(16, *widths)),
        *(rows, step, splits, columns),
    )


@triton.jit(do_not_specialize=["count"])
def shrink(
    x: tl.tensor,
    down: tl.tensor,
    sums: tl.tensor,  # [rows, parts, splits, rank]
    slots: tl.tensor,
    ranks: tl.tensor,
    count: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Grid: tiles of rows for each slot; blocks of ranks for each part; splits of the depth."""
    part, first = tl.program_id(1) % SHAPE.parts, tl.program_id(1) // SHAPE.parts * RANK_UNIT
    slot, rows, is_own, rank = _own_rows(slots, ranks, count, part, SHAPE)
    if first >= rank:
        return
    block, split = first + tl.arange(0, RANK_UNIT)[None, :], tl.program_id(2)
    lines = (slot * SHAPE.parts + part) * SHAPE.rank + block
    steps: tl.constexpr = (SHAPE.inputs + SHAPE.step - 1) // SHAPE.step
    total = tl.zeros((SHAPE.rows, RANK_UNIT), tl.float32)
    for step in range(split * steps // SHAPE.splits, (split + 1) * steps // SHAPE.splits):
        depths = step * SHAPE.step + tl.arange(0, SHAPE.step)
        is_read = depths < SHAPE.inputs
        own = tl.load(x + rows * SHAPE.inputs + depths[None, :], is_own & is_read[None, :], 0.0)
        weights = tl.load(down + lines * SHAPE.inputs + depths[:, None], is_read[:, None], 0.0)
        total = tl.dot(own, weights, total, input_precision="ieee")
    at = ((rows * SHAPE.parts + part) * SHAPE.splits + split) * SHAPE.rank + block
    tl.store(sums + at, total, is_own)


@triton.jit(do_not_specialize=["count"])
def expand(
    sums: tl.tensor,
    up: tl.tensor,
    product: tl.tensor,
    slots: tl.tensor,
    ranks: tl.tensor,
    count: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Grid: tiles of rows for each slot; parts; blocks of a part's columns."""
    part = tl.program_id(1)
    start = _part_start(part, SHAPE) + tl.program_id(2) * SHAPE.columns
    end = _part_start(part + 1, SHAPE)
    slot, rows, is_own, rank = _own_rows(slots, ranks, count, part, SHAPE)
    if (rank == 0) | (start >= end):
        return
    columns = start + tl.arange(0, SHAPE.columns)[None, :]
    targets, is_inside = product + rows * SHAPE.outputs + columns, columns < end
    total = tl.load(targets, is_own & is_inside, 0.0).to(tl.float32)
    own_sums = sums + (rows * SHAPE.parts + part) * SHAPE.splits * SHAPE.rank
    for first in tl.range(0, rank, RANK_UNIT, num_stages=1):
        block = tl.multiple_of(first, RANK_UNIT) + tl.arange(0, RANK_UNIT)
        lines = slot * SHAPE.rank + block[:, None]
        weights = tl.load(up + lines * SHAPE.outputs + columns, is_inside, 0.0)
        narrow = tl.zeros((SHAPE.rows, RANK_UNIT), tl.float32)
        for split in tl.static_range(SHAPE.splits):
            narrow += tl.load(own_sums + split * SHAPE.rank + block[None, :], is_own, 0.0)
        total = tl.dot(narrow.to(weights.dtype), weights, total, input_precision="ieee")
    tl.store(targets, total, is_own & is_inside)


@triton.jit
def _own_rows(
    slots: tl.tensor, ranks: tl.tensor, count: tl.tensor, part: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """This program's slot and tile, which rows have that slot, and its rank: 0 if none has."""
    slot = tl.program_id(0) % SHAPE.slots
    rows = tl.program_id(0) // SHAPE.slots * SHAPE.rows + tl.arange(0, SHAPE.rows)
    rank = tl.load(ranks + part * SHAPE.slots + slot)
    is_own = tl.load(slots + rows, rows < count, -1) == slot
    rank *= tl.max(is_own.to(tl.int32))
    return slot.to(tl.int64), rows.to(tl.int64)[:, None], is_own[:, None], rank


@triton.jit
def _part_start(part: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Gives a part's first column as a product, which shows the compiler that loads may be wide."""
    start = tl.where(part > 1, SHAPE.third_start, part * SHAPE.second_start)
    return tl.where(part > 2, SHAPE.outputs, start) // SHAPE.alignment * SHAPE.alignment
