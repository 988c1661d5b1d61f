"""Chooses each row's experts, and lists each expert's rows."""

import triton
import triton.language as tl

from nereid.ops.cuda.overlap import Overlapping, wait_for_inputs

# Even a row of NaN must get experts that exist and differ. So merits are bounded, and what may not
# be chosen is below them: experts in a closed group, then those that are taken or do not exist.
MOST = tl.constexpr(1e30)
CLOSED = tl.constexpr(-1e35)
ABSENT = tl.constexpr(float("-inf"))


@Overlapping
@triton.jit(do_not_specialize=["rows"])
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    counts: tl.tensor,  # [experts], zeros
    members: tl.tensor,  # [experts, rows]: choices, numbered row * chosen + turn, in any order
    shares: tl.tensor,  # [choices]
    rows: tl.tensor,
    ROUTING: tl.constexpr,
) -> None:
    """Grid: rows. Experts are held as [groups, experts in a group]."""
    wait_for_inputs()
    row = tl.program_id(0)
    groups = tl.arange(0, ROUTING.group_block)[:, None]
    places = tl.arange(0, ROUTING.size_block)[None, :]
    ids = groups * ROUTING.size + places
    exists = (groups < ROUTING.groups) & (places < ROUTING.size)
    experts: tl.constexpr = ROUTING.groups * ROUTING.size
    scores = tl.load(logits + row * experts + ids, exists, ABSENT).to(tl.float32)
    if ROUTING.sigmoid:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + ids, exists, 0.0)
    merits = tl.where(merits < MOST, tl.maximum(merits, -MOST), MOST)  # NaN wins, so it shows
    merits = tl.where(exists, merits, ABSENT)

    if ROUTING.chosen_groups < ROUTING.groups:
        is_top = _turns(merits, places, ROUTING.group_top, 1) >= 0
        totals = tl.sum(tl.where(is_top, merits, 0.0), 1, keep_dims=True)
        is_open = _turns(totals, groups, ROUTING.chosen_groups, 0) >= 0
        merits = tl.where(is_open, merits, tl.minimum(merits, CLOSED))
    turns = _turns(merits, tl.where(exists, ids, experts), ROUTING.chosen, None)
    is_chosen, choices = turns >= 0, row * ROUTING.chosen + turns
    if ROUTING.normalized:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    if expert_scales is not None:
        scores *= tl.load(expert_scales + ids, exists, 0.0)
    tl.store(shares + choices, scores * ROUTING.scale, is_chosen)
    before = tl.atomic_add(counts + ids, 1, is_chosen, sem="relaxed")
    tl.store(members + ids * rows + before, choices, is_chosen)


@triton.jit
def _turns(merits: tl.tensor, ids: tl.tensor, COUNT: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """Numbers the best along an axis from 0, with -1 for the rest. Ties go to the lower id."""
    turns = tl.full(merits.shape, -1, tl.int32)
    for turn in range(COUNT):
        is_best = merits == tl.max(merits, AXIS, keep_dims=True)
        is_next = ids == tl.min(tl.where(is_best, ids, 1 << 30), AXIS, keep_dims=True)
        turns, merits = tl.where(is_next, turn, turns), tl.where(is_next, ABSENT, merits)
    return turns
