"""The gathered low-rank product of the reference, static and CPU ops."""

import pytest
import torch
from torch.testing import assert_close

from nereid.ops.cpu import CpuOps
from nereid.ops.reference import ReferenceOps
from nereid.ops.static import StaticOps
from support.kernels import INSTRUCTION_SETS
from support.low_rank import RANKS, fill_slots, random_slots, with_terms
from support.tolerances import values

SHAPES = [(1, (1,)), (37, (21, 7, 9)), (130, (48, 32))]


def check_ops(ops):
    """Yields each checked product, with what went into it."""
    torch.manual_seed(0)
    for inputs, widths in SHAPES:
        low_rank = ops.blank_low_rank(inputs, widths, len(RANKS), rank=48)
        fill_slots(ops, low_rank, inputs, [(48, 48, 48)] * len(RANKS))  # which must leave no trace
        changes = fill_slots(ops, low_rank, inputs)
        for rows in (1, 3, 14, 60):
            x, base, slots = values(rows, inputs), values(rows, sum(widths)), random_slots(rows)
            x[1:2] = torch.nan  # which must stay in its row, and out of it too without an adapter
            slots[1:2] = -1
            actual = ops.add_low_rank(base.clone(), x, low_rank, slots)
            assert_close(actual, with_terms(base, x, changes, slots), atol=3e-5, rtol=1e-5)
            yield actual, base, x, low_rank, slots


@pytest.mark.parametrize("kind", [ReferenceOps, StaticOps])
def test_in_plain_torch(kind):
    assert list(check_ops(kind(torch.device("cpu"), torch.float32)))


@pytest.mark.kernels(INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernels_give_a_row_the_same_bits_alone(kernels, dtype):
    ops = CpuOps(dtype, kernels, threads=3)
    for together, base, x, low_rank, slots in check_ops(ops):
        for row in range(min(len(x), 8)):
            own = slice(row, row + 1)
            assert ops.add_low_rank(base[own], x[own], low_rank, slots[own]).equal(together[own])
