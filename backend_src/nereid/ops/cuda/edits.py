"""Biases, penalties and grammars' masks. Each touches only the scores that it changes."""

import triton
import triton.language as tl

ENTRY_BLOCK = tl.constexpr(256)
MASKED_BLOCK = tl.constexpr(4096)


@triton.jit
def edit_scores(
    scores: tl.tensor,
    starts: tl.tensor,
    entries: tl.tensor,  # [any number, 2]: a token and an amount
    penalties: tl.tensor,  # [rows, 3], or None to add the amounts
    VOCABULARY: tl.constexpr,
) -> None:
    """Grid: rows, and any number of programs that share a row's entries."""
    row = tl.program_id(0)
    start, stop = tl.load(starts + row), tl.load(starts + row + 1)
    scores += row.to(tl.int64) * VOCABULARY
    stride = tl.num_programs(1) * ENTRY_BLOCK
    for first in range(start + tl.program_id(1) * ENTRY_BLOCK, stop, stride):
        at = first + tl.arange(0, ENTRY_BLOCK)
        exists = at < stop
        places = scores + tl.load(entries + 2 * at, exists, 0.0).to(tl.int32)
        amounts = tl.load(entries + 2 * at + 1, exists, 0.0)
        if penalties is None:
            tl.atomic_add(places, amounts, exists, sem="relaxed")  # a token may have several
        else:
            repetition = tl.load(penalties + 3 * row)
            shifts = tl.load(penalties + 3 * row + 1) + tl.load(penalties + 3 * row + 2) * amounts
            seen = tl.load(places, exists, 0.0)
            seen = tl.where(seen < 0, seen * repetition, tl.div_rn(seen, repetition))
            tl.store(places, seen - tl.where(amounts > 0, shifts, 0.0), exists)


@triton.jit
def forbid_tokens(
    scores: tl.tensor, mask_rows: tl.tensor, masks: tl.tensor, VOCABULARY: tl.constexpr
) -> None:
    """Grid: rows, blocks of the vocabulary."""
    row = tl.program_id(0)
    mask_row = tl.load(mask_rows + row)
    if mask_row >= 0:
        ids = tl.program_id(1) * MASKED_BLOCK + tl.arange(0, MASKED_BLOCK)
        exists = ids < VOCABULARY
        words = tl.load(masks + mask_row * ((VOCABULARY + 31) // 32) + ids // 32, exists, 0)
        is_forbidden = (words >> (ids % 32)) & 1 == 0
        places = scores + row.to(tl.int64) * VOCABULARY + ids
        tl.store(places, float("-inf"), exists & is_forbidden)
