"""Compares the kernels that edit scores and choose tokens with plain torch's choices."""

import torch
from torch import Tensor

from nereid.devices.findings import Finding
from nereid.ops.cutoffs import GREEDY, Cutoffs
from nereid.ops.interface import Ops
from nereid.ops.sampling import Sampling

CUTOFFS = [GREEDY, Cutoffs(1), Cutoffs(0.7, top_k=40), Cutoffs(1, top_p=0.9), Cutoffs(1, min_p=0.1)]
ROWS = 4 * len(CUTOFFS)
TOLERANCE = 0.1  # the share of tokens that differ: rounding may decide one at a boundary


def check_sampling(ops: Ops, vocab_size: int) -> Finding:
    def differing() -> float:
        differs = _choices(ops.sampling, ops, vocab_size) != _choices(Sampling(), ops, vocab_size)
        return float(differs.float().mean(1).max())

    return Finding.of("sampling", f"{vocab_size} tokens", differing, TOLERANCE)


def _choices(sampling: Sampling, ops: Ops, vocab_size: int) -> Tensor:
    """Each row's best token, and its drawn one after a bias, penalties and a mask."""
    random, device = torch.Generator().manual_seed(0), ops.device
    # Few tokens matter, so that a draw is seldom near a boundary.
    scores = 6 * torch.randn(ROWS + 1, vocab_size, generator=random).to(device)
    chosen = torch.zeros(2, ROWS + -ROWS % 4, dtype=torch.int32, device=device)[:, :ROWS]
    sampling.choose_best(scores[:ROWS].to(ops.dtype), chosen[0])

    starts = torch.arange(ROWS + 1, dtype=torch.int32, device=device)
    first, second = scores[:ROWS].topk(2).indices.float().T
    ones, penalties = torch.ones_like(first), torch.full((ROWS + 1, 3), 1.5, device=device)
    sampling.add(scores.view(-1), starts, torch.stack([second, 3 * ones], 1))
    sampling.penalize(scores.view(-1), starts, torch.stack([first, ones], 1), penalties)
    every_other = torch.full((1, -(-vocab_size // 32)), 0x55555555, dtype=torch.int32)
    sampling.forbid(scores[:ROWS], starts[:ROWS] % 2 - 1, every_other.to(device))

    chances = torch.rand(ROWS, 1, generator=random)
    parameters = torch.cat([torch.tensor(CUTOFFS * 4), chances], 1).to(device)
    for stage in sampling.choice_stages(CUTOFFS[1:]):
        stage(scores[:ROWS], parameters, chosen[1])
    return chosen
