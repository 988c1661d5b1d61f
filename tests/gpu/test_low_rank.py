"""Adapters' products against each row's own merged weight."""

from dataclasses import replace

import pytest
import torch

from support.low_rank import RANKS, fill_slots, random_slots, with_terms
from support.tolerances import check, exact, values


def adapted_matrix(ops, inputs, widths):
    """Also gives its weight, and each slot's change to that."""
    weight = exact(values(sum(widths), inputs) / inputs**0.5)
    low_rank = ops.blank_low_rank(inputs, widths, len(RANKS), rank=48)
    fill_slots(ops, low_rank, inputs, [(48, 48, 48)] * len(RANKS))  # which must leave no trace
    changes = fill_slots(ops, low_rank, inputs)
    return replace(ops.matrix(weight), low_rank=low_rank), weight, changes


@pytest.mark.parametrize(
    ("rows", "inputs", "widths"),
    [(1, 40, (24,)), (19, 75, (21, 7, 9)), (5, 1040, (272, 32)), (70, 64, (32, 16, 16))],
    ids=str,
)
def test_each_row_gets_its_own_adapter(ops, rows, inputs, widths):
    matrix, weight, changes = adapted_matrix(ops, inputs, widths)
    x, residual, slots = values(rows, inputs), values(rows, sum(widths)), random_slots(rows)
    slots[0] = 0
    if rows > 1:
        x[-1], slots[-1] = torch.nan, -1  # as padding may be
    actual = ops.lora_linear(ops.constant(x), matrix, slots.to(ops.device), ops.constant(residual))
    check(ops, actual, with_terms(x @ weight.T + residual, x, changes, slots))


@pytest.mark.parametrize("rows", [16, 300])
def test_a_graph_follows_new_slots_and_new_adapters(ops, rows):
    if ops.device.type == "cpu":
        pytest.skip("there are no graphs")
    matrix, weight, _ = adapted_matrix(ops, 4096, (4096, 1024, 1024))
    x = values(rows, 4096)
    placed, slots = ops.constant(x), torch.full((rows, 1), -1, dtype=torch.int32, device=ops.device)
    ops.lora_linear(placed, matrix, slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = ops.lora_linear(placed, matrix, slots)
    for _ in range(2):
        changes = fill_slots(ops, matrix.low_rank, 4096)
        slots.copy_(random_slots(rows))
        graph.replay()
        check(ops, actual, with_terms(x @ weight.T, x, changes, slots), least=1e-4)
