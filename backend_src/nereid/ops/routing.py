"""Chooses each row's experts, in plain torch."""

import torch
from torch import Tensor

from nereid.ops.interface import Routing


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their float32 shares: both [rows, chosen]."""
    scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(-1)
    merits = scores if routing.bias is None else scores + routing.bias
    if routing.chosen_groups < routing.groups:
        grouped = torch.unflatten(merits, 1, (routing.groups, -1))
        best = _best(grouped.topk(routing.group_top).values.sum(-1), routing.chosen_groups)
        is_open = (best[..., None] == torch.arange(routing.groups, device=best.device)).any(1)
        merits = grouped.masked_fill(~is_open[..., None], -torch.inf).flatten(1)
    ids = _best(merits, routing.chosen)
    shares = scores.gather(1, ids)
    if routing.normalized:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    if routing.expert_scales is not None:
        shares = shares * routing.expert_scales[ids]
    return ids, shares * routing.scale


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(descending=True, stable=True).indices[:, :count]
