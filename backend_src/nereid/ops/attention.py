"""The arithmetic of attention, in plain torch."""

import torch
from torch import Tensor

from nereid.ops.interface import Attention


def joined(qkv: Tensor, latents: Tensor | None) -> Tensor:
    return qkv if latents is None else torch.cat([qkv, latents], 1)


def scores(queries: Tensor, keys: Tensor, distances: Tensor, attention: Attention) -> Tensor:
    """Float32 [sequences, heads, queries, keys], ready for a softmax.

    `distances` is how many positions each key is behind each query, or negative if it is hidden.
    """
    grouped = queries.reshape(len(queries), attention.kv_heads, -1, attention.head_dim)
    result = (grouped @ keys.transpose(2, 3)).view(*queries.shape[:3], -1).float() * attention.scale
    if attention.softcap:
        result = attention.softcap * torch.tanh(result / attention.softcap)
    if attention.slopes is not None:
        result = result - attention.slopes[:, None, None] * distances[:, None]
    return result.masked_fill(~visible(distances, attention)[:, None], -torch.inf)


def softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(-1)
    extra = sinks[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, extra], -1).softmax(-1)[..., :-1].contiguous()


def weighted(weights: Tensor, values: Tensor) -> Tensor:
    grouped = weights.to(values.dtype).view(*values.shape[:2], -1, values.shape[2])
    return (grouped @ values).view(*weights.shape[:3], -1)


def visible(distances: Tensor, attention: Attention) -> Tensor:
    return (distances >= 0) & (distances < attention.window) if attention.window else distances >= 0


def distances_of(cached: int, trunk: int, parents: list[int]) -> Tensor:
    """Gives the `distances` of `scores` for a trunk and its tree, as [new slots, all slots]."""
    slots = torch.arange(trunk + len(parents))
    positions, sees = slots.clone(), slots[cached:, None] >= slots
    if parents:
        ancestors = torch.eye(len(parents), dtype=torch.bool)
        for node, parent in enumerate(parents):
            if parent >= 0:
                ancestors[node] |= ancestors[parent]
        positions[trunk:] = trunk - 1 + ancestors.sum(1)
        new_nodes = min(len(parents), len(sees))
        sees[-new_nodes:, trunk:] = ancestors[-new_nodes:]
    return torch.where(sees, positions[cached:, None] - positions, -1)


def is_ancestor(ancestors: Tensor, nodes: Tensor) -> Tensor:
    """Whether each node's bit is set in rows of `Batch.ancestors`, whose two words come last."""
    low, high = ancestors.unbind(-1)
    return (torch.where(nodes < 32, low, high) >> (nodes & 31)) & 1 == 1


def seeing_ahead(distances: Tensor, own_slots: Tensor, ahead: Tensor) -> Tensor:
    """Also shows each row the `ahead` slots after its own. Both have a last axis of 1."""
    leads = torch.arange(distances.shape[-1], device=distances.device) - own_slots
    return distances.masked_fill((leads > 0) & (leads <= ahead), 0)


def rotate(x: Tensor, cos_sin: Tensor, start: int) -> Tensor:
    """Rotates each head from `start` on, as far as the table is wide."""
    cos, sin = cos_sin.chunk(2, dim=-1)
    stop = start + cos_sin.shape[-1]
    low, high = x[..., start:stop].chunk(2, dim=-1)
    parts = x[..., :start], low * cos - high * sin, high * cos + low * sin, x[..., stop:]
    return torch.cat([part for part in parts if part.shape[-1]], dim=-1)
