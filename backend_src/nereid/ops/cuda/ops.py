"""Launches the kernels. Grids follow shapes alone and no value is read, as graphs require."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr

from nereid.ops.cuda import rowwise
from nereid.ops.cuda.attention import (
    FEWEST_PAGES,
    MOST_PARTS,
    attend_long,
    attend_short,
    merge_parts,
)
from nereid.ops.interface import Activation, Attention, Batch, Matrix, Norm
from nereid.ops.reference import ReferenceOps

SHORT_ROWS = 8
ACTIVATION_BLOCK = 1024


class Tensors(NamedTuple):
    """What attention reads."""

    queries: Tensor
    key_pool: Tensor
    value_pool: Tensor
    pages: Tensor
    ancestors: Tensor
    slopes: Tensor | None
    scale: float


class Shape(NamedTuple):
    """What attention is compiled for. Nothing in it follows a batch's size."""

    heads: int
    group: int
    dim: int
    dim_block: int
    window: int  # 0 for none
    softcap: float  # likewise
    short_rows: int  # the most in a span whose context is split
    tile: int  # queries in a program
    step: int  # keys that it takes at once

    def constant(self) -> "Shape":
        """Triton takes a field as a constant only if it is marked itself."""
        return Shape(*map(constexpr, self))


class CudaOps(ReferenceOps):
    name = "Triton-language kernels"
    layout = "packed"

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        x, width = x.contiguous(), x.shape[-1]
        residual = None if residual is None else residual.contiguous()
        result, block = torch.empty_like(x), next_power_of_2(width)
        rowwise.normalize[(x.numel() // width,)](
            x, residual, result, *_fields(norm), width, block, num_warps=_clamp(block // 512, 1, 16)
        )
        return result

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if residual is None or matrix.bias is not None:
            return super().linear(x, matrix, residual)
        return torch.addmm(residual, x, self.unpack(matrix).T)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        width = x.shape[-1] // (1 + gated)
        result = x.new_empty(*x.shape[:-1], width)
        rowwise.activate[result.numel() // width, cdiv(width, ACTIVATION_BLOCK)](
            x.contiguous(), result, activation, gated, width, ACTIVATION_BLOCK
        )
        return result

    def store(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
        kv_heads, dim = attention.kv_heads, attention.head_dim
        group = attention.heads // kv_heads
        blocks = next_power_of_2(group), next_power_of_2(dim)
        queries = qkv.new_empty(len(qkv), attention.heads, dim)
        rowwise.rotate_and_store[len(qkv), kv_heads](
            *(qkv.contiguous(), queries, cache[0], cache[1]),
            *(batch.slots, batch.positions, attention.rotary),
            *(*_fields(attention.query_norm), *_fields(attention.key_norm)),
            *(kv_heads, group, dim, *blocks),
            num_warps=_clamp(blocks[0] * blocks[1] // 512, 1, 8),
        )
        return queries

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: Tensor,
        batch: Batch,
        latents: Tensor | None = None,
    ) -> Tensor:
        if latents is not None or self.int8_kv:
            raise NotImplementedError("the CUDA kernels have no latent attention or int8 cache")
        queries = self.store(qkv, attention, cache, batch)
        read = (queries, cache[0], cache[1], batch.pages, batch.ancestors)
        tensors = Tensors(*read, attention.slopes, float(attention.scale))
        result, spans, count = torch.empty_like(queries), batch.spans, len(batch.spans)
        shape = self._shape(attention, 1 if batch.longest == 1 else SHORT_ROWS)
        if not 0 < batch.longest <= shape.short_rows:
            tiles = count + len(qkv) * shape.group // shape.tile
            attend_long[tiles, attention.kv_heads](tensors, spans, count, result, shape.constant())

        most_queries = shape.short_rows * shape.group
        shape = shape._replace(tile=_clamp(next_power_of_2(most_queries), 16, shape.tile))
        programs = count + min(MOST_PARTS.value - 1, len(batch.pages) // FEWEST_PAGES.value)
        parts = [
            qkv.new_empty(programs, shape.short_rows, shape.heads, width, dtype=torch.float32)
            for width in (shape.dim, 2)
        ]
        grid = programs, attention.kv_heads, cdiv(most_queries, shape.tile)
        attend_short[grid](tensors, spans, count, *parts, shape.constant())
        merge_parts[count, shape.heads](spans, count, *parts, result, shape.constant(), num_warps=1)
        return result.flatten(1)

    def _shape(self, attention: Attention, short_rows: int) -> Shape:
        # Products need 16 a side. Tiles shrink for wide heads, to fit 99 KB of shared memory, and
        # again for float32, whose products use no tensor cores and so many more registers.
        dim_block = max(16, next_power_of_2(attention.head_dim))
        side = _clamp(32768 // (dim_block * self.dtype.itemsize**2), 16, 64)
        return Shape(
            heads=attention.heads,
            group=attention.heads // attention.kv_heads,
            dim=attention.head_dim,
            dim_block=dim_block,
            window=attention.window or 0,
            softcap=attention.softcap or 0.0,
            short_rows=short_rows,
            tile=side,
            step=side,
        )


def _fields(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float, bool]:
    return (norm.gain, norm.bias, norm.eps, norm.centered) if norm else (None, None, 0.0, False)


def _clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
