"""The ops in plain torch. They run on any torch device and define what the tuned ones must do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nereid.ops.interface import PAGE_SIZE, Activation, Attention, Batch, Matrix, Norm, Ops


class ReferenceOps(Ops):
    name = "reference ops"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(self.name, device, dtype)

    def constant(self, values: Tensor) -> Tensor:
        # A copy, so that nothing stays mapped to a checkpoint file that may be replaced.
        return values.to(self.device, self.dtype, copy=True)

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        placed_bias = None if bias is None else self.constant(bias)
        return Matrix(self.constant(weight).contiguous(), placed_bias, *weight.shape)

    def kv_cache(self, layers: int, pages: int, attention: Attention) -> Tensor:
        shape = (layers, 2, pages, PAGE_SIZE, attention.kv_heads, attention.head_dim)
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    def move(self, cache: Tensor, attention: Attention, moves: list[tuple[int, int]]) -> None:
        sources, targets = torch.tensor(moves, device=self.device).T
        slots = cache.flatten(2, 3)
        slots.index_copy_(2, targets, slots.index_select(2, sources))

    def lookup(self, table: Matrix, ids: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = F.embedding(ids, table.data)
        return rows if residual is None else rows + residual

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.centered:
            return F.layer_norm(x, x.shape[-1:], norm.gain, norm.bias, norm.eps)
        return F.rms_norm(x.float(), x.shape[-1:], eps=norm.eps).to(x.dtype) * norm.gain

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        product = F.linear(x, matrix.data, matrix.bias)
        return product if residual is None else product + residual

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if gated:
            gate, up = x.chunk(2, dim=-1)
            return self.activate(gate, activation, gated=False) * up
        if activation == "silu":
            return F.silu(x)
        return F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
        queries = self.store(qkv, attention, cache, batch)
        attended = []
        for first_row, rows, cached, first_page, trunk, first_parent in batch.spans.tolist():
            length = cached + rows
            pages = batch.pages[first_page : first_page + -(-length // PAGE_SIZE)]
            # [2, kv heads, length, head_dim]
            context = cache.index_select(1, pages).flatten(1, 2)[:, :length].transpose(1, 2)
            parents = batch.parents[first_parent : first_parent + length - trunk].tolist()
            distances = _distances(cached, trunk, parents).to(self.device)
            own = queries[None, first_row : first_row + rows].transpose(1, 2)
            result = self.mix(own, context[:1], context[1:], distances[None], attention)
            attended.append(result[0].transpose(0, 1).flatten(1))
        return torch.cat(attended)

    def store(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
        """Caches the keys and values, and gives the queries: [rows, heads, head_dim]."""
        heads = qkv.view(len(qkv), -1, attention.head_dim)
        queries, keys, values = torch.split(heads, [attention.heads, *[attention.kv_heads] * 2], 1)
        if attention.query_norm and attention.key_norm:
            queries = self.norm(queries, attention.query_norm)
            keys = self.norm(keys, attention.key_norm)
        if attention.rotary is not None:
            cos_sin = attention.rotary.index_select(0, batch.positions)[:, None]
            queries, keys = _rotate(queries, cos_sin), _rotate(keys, cos_sin)
        cache.flatten(1, 2).index_copy_(1, batch.slots.long(), torch.stack([keys, values]))
        return queries

    def mix(
        self, queries: Tensor, keys: Tensor, values: Tensor, distances: Tensor, attention: Attention
    ) -> Tensor:
        """Attention over [sequences, heads, tokens, head_dim]. `scores` explains `distances`."""
        if attention.softcap or attention.slopes is not None:
            weights = scores(queries, keys, distances, attention).softmax(-1)
            return weighted(weights, values)
        return self.fused_attention(
            queries, keys, values, _is_seen(distances, attention)[:, None], attention.scale
        )

    def fused_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, is_seen: Tensor, scale: float
    ) -> Tensor:
        return F.scaled_dot_product_attention(
            queries, keys, values, attn_mask=is_seen, scale=scale, enable_gqa=True
        )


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
    return result.masked_fill(~_is_seen(distances, attention)[:, None], -torch.inf)


def weighted(weights: Tensor, values: Tensor) -> Tensor:
    grouped = weights.to(values.dtype).view(*values.shape[:2], -1, values.shape[2])
    return (grouped @ values).view(*weights.shape[:3], -1)


def _is_seen(distances: Tensor, attention: Attention) -> Tensor:
    return (distances >= 0) & (distances < attention.window) if attention.window else distances >= 0


def _distances(cached: int, trunk: int, parents: list[int]) -> Tensor:
    """[new slots, all slots]"""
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


def _rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin.chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
