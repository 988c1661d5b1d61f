"""Random adapters in a matrix's slots, and what they should add, worked out a row at a time."""

import torch

from support.tolerances import exact, values

# For each slot, each part's rank.
RANKS = [(16, 16, 16), (3, 0, 40), (0, 0, 0), (1, 17, 8)]


def fill_slots(ops, low_rank, inputs, ranks=RANKS):
    """Gives each slot's whole change to the weight."""
    changes = []
    for slot, own in enumerate(ranks):
        parts = []
        for part, (width, rank) in enumerate(zip(low_rank.widths, own, strict=False)):
            down = exact(values(rank, inputs) / inputs**0.5)
            up = exact(values(width, rank) / max(1, rank) ** 0.5)
            ops.fill_low_rank(low_rank, slot, part, down, up)
            parts.append(up @ down)
        changes.append(torch.cat(parts))
    return changes


def random_slots(rows):
    """With -1 for no adapter."""
    return torch.randint(-1, len(RANKS), (rows, 1), dtype=torch.int32)


def with_terms(product, x, changes, slots):
    rows = zip(product, x, slots.flatten().tolist(), strict=True)
    return torch.stack([own + changes[slot] @ row if slot >= 0 else own for own, row, slot in rows])
