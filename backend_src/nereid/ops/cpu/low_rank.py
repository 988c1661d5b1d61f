"""Lays out adapters' matrices as csrc/low_rank.h reads them."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from nereid.ops.cpu.calls import STRIP, Argument
from nereid.ops.cpu.memory import Arena
from nereid.ops.cpu.packing import lines_of, pack_floats
from nereid.ops.interface import LowRank


def blank(
    inputs: int, widths: tuple[int, ...], slots: int, rank: int, dtype: torch.dtype, arena: Arena
) -> LowRank:
    down = slots, len(widths), _strips(rank) * lines_of(inputs, None, dtype), STRIP
    up = slots, sum(map(_strips, widths)), lines_of(rank, None, dtype), STRIP
    ranks = torch.zeros(len(widths), slots, dtype=torch.int32)
    return LowRank(arena.empty(down, torch.int32), arena.empty(up, torch.int32), ranks, widths)


def fill(
    low_rank: LowRank, slot: int, part: int, down: Tensor, up: Tensor, dtype: torch.dtype
) -> None:
    low_rank.ranks[part, slot] = len(down)
    rooms = low_rank.down[slot, part], low_rank.up[slot, _first_strip(low_rank, part) :]
    for room, weight in zip(rooms, (down, up) if len(down) else (), strict=False):
        strips, lines = _strips(len(weight)), lines_of(weight.shape[1], None, dtype)
        used = room.view(-1, STRIP)[: strips * lines]
        pack_floats(used.view(strips, lines, STRIP), weight, dtype)


def call_arguments(low_rank: LowRank) -> Iterator[dict[str, Argument]]:
    """Yields the kernel's arguments for each module that the matrix stacks."""
    down, up, widths = low_rank.down, low_rank.up, low_rank.widths
    for part, (width, start) in enumerate(zip(widths, accumulate(widths, initial=0), strict=False)):
        yield {
            "weight": down[0][part],
            "up": up[0][_first_strip(low_rank, part)],
            "ranks": low_rank.ranks[part],
            "down_stride": down.stride(0) * down.itemsize,
            "up_stride": up.stride(0) * up.itemsize,
            "matrices": len(down),
            "outputs": width,
            "first_column": start,
        }


def _strips(outputs: int) -> int:
    return -(-outputs // STRIP)


def _first_strip(low_rank: LowRank, part: int) -> int:
    return sum(map(_strips, low_rank.widths[:part]))
