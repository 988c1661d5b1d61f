"""Launches the kernels. Grids follow shapes alone and no value is read, as graphs require."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from nereid.ops.cuda import rotary, rowwise
from nereid.ops.cuda.attention import (
    FEWEST_PAGES,
    MOST_PARTS,
    attend_long,
    attend_short,
    merge_parts,
)
from nereid.ops.cuda.launching import clamp, constant
from nereid.ops.cuda.low_rank import with_low_rank
from nereid.ops.cuda.pool import codes_and_bounds
from nereid.ops.cuda.products import choose, is_matvec, product
from nereid.ops.cuda.recurrence import convolve, recur
from nereid.ops.cuda.sampling import CudaSampling
from nereid.ops.interface import (
    ARITHMETIC_OPS,
    PAGE_SIZE,
    SEQUENCE_OPS,
    Activation,
    Attention,
    Batch,
    ClampedSwiglu,
    Convolution,
    Experts,
    LowRank,
    Matrix,
    Norm,
    Recurrence,
)
from nereid.ops.static import StaticOps

SHORT_ROWS = 8
SHORT_QUERIES = 256  # of a kv head: more would make the parts' sums too large
ACTIVATION_BLOCK = 1024


class AttentionInputs(NamedTuple):
    """What the attention kernels read."""

    queries: Tensor
    key_pool: Tensor
    value_pool: Tensor | None
    pages: Tensor
    ancestors: Tensor
    ahead: Tensor | None
    slopes: Tensor | None
    sinks: Tensor | None
    scale: float


class AttentionShape(NamedTuple):
    """What attention is compiled for. Nothing in it follows a batch's size."""

    heads: int
    kv_heads: int
    group: int  # queries of a kv head
    dim: int  # of a value
    dim_block: int
    rest: int  # of a key, beyond that
    rest_block: int
    page_stride: int
    window: int  # 0 for none
    softcap: float  # 0 for none
    short_rows: int  # the most in a span whose context is split
    tile: int  # queries in a program
    step: int  # keys that it takes at once
    stages: int  # steps in flight


class CudaOps(StaticOps):
    name = "Triton-language kernels"
    layout = "packed"
    sampling = CudaSampling()
    kernels = (*ARITHMETIC_OPS, "add_low_rank", "sampling")

    @classmethod
    def replaced_with(cls, op: str) -> tuple[str, ...]:
        if op == "add_low_rank":
            return op, "lora_linear"
        # Plain torch needs a batch as a grid, which the kernels do not read.
        return (*SEQUENCE_OPS, "layout", "kv_cache", "move") if op in SEQUENCE_OPS else (op,)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        x, width = x.contiguous(), x.shape[-1] // norm.groups
        residual = None if residual is None else residual.contiguous()
        result, block = torch.empty_like(x), next_power_of_2(width)
        rowwise.normalize[(x.numel() // width,)](
            *(x, residual, result, rowwise.norm_arguments(norm), norm.groups, width, block),
            num_warps=clamp(block // 512, 1, 16),
        )
        return result

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if matrix.parts:
            return super().linear(x, matrix, residual)
        if self.takes_fp8(matrix):
            return product(x, matrix, torch.float8_e4m3fn, residual)
        if matrix.format or is_matvec(x, matrix):
            return product(x, matrix, self._rounding(matrix), residual)
        if residual is None or matrix.bias is not None:
            return super().linear(x, matrix, residual)
        return torch.addmm(residual, x, matrix.data.T)

    def add_low_rank(self, product: Tensor, x: Tensor, low_rank: LowRank, slots: Tensor) -> Tensor:
        return with_low_rank(lambda: product, x, low_rank, slots)

    def lora_linear(
        self, x: Tensor, matrix: Matrix, slots: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        assert matrix.low_rank
        return with_low_rank(lambda: self.linear(x, matrix, residual), x, matrix.low_rank, slots)

    def per_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        heads = x.reshape(-1, x.shape[1] // matrix.count)
        result = product(heads, matrix, self._rounding(matrix))
        result[:, matrix.outputs :] = heads[:, matrix.inputs :]
        return result.view(len(x), matrix.count * result.shape[1])

    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        choices, first, second = choose(logits, experts.routing), experts.mlp_in, experts.mlp_out
        x = product(x, first, self._rounding(first), choices=choices)
        x = self.activate(x, experts.activation, experts.gated)
        return product(x, second, self._rounding(second), residual, choices, gathers=True)

    def _rounding(self, matrix: Matrix) -> torch.dtype | None:
        return torch.int8 if self.takes_int8(matrix) else None

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        is_clamped = isinstance(activation, ClampedSwiglu)
        width = x.shape[-1] // (2 if gated or is_clamped else 1)
        x, result = x.contiguous(), x.new_empty(*x.shape[:-1], width)
        grid = result.numel() // width, cdiv(width, ACTIVATION_BLOCK)
        if is_clamped:
            rowwise.clamped_swiglu[grid](
                x, result, *map(float, activation), width, ACTIVATION_BLOCK
            )
        else:
            rowwise.activate[grid](x, result, activation, gated, width, ACTIVATION_BLOCK)
        return result

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        result, width = x.new_empty(x.shape), x.shape[-1]
        rowwise.gate[x.numel() // width, cdiv(width, ACTIVATION_BLOCK)](
            *(x.contiguous(), gates.contiguous(), result),
            *(activation, gates.shape[-1] == 1, width, ACTIVATION_BLOCK),
        )
        return result

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        return convolve(x, convolution, states, batch)

    def recur(
        self, qkv: Tensor, steps: Tensor, recurrence: Recurrence, states: Tensor, batch: Batch
    ) -> Tensor:
        return recur(qkv, steps, recurrence, states, batch)

    def kv_cache(self, layers: int, pages: int, attention: Attention) -> Tensor:
        cache = super().kv_cache(layers, pages, attention)
        return cache.flatten(3) if self.int8_kv else cache

    def move(self, cache: Tensor, attention: Attention, moves: list[tuple[int, int]]) -> None:
        if not self.int8_kv:
            super().move(cache, attention, moves)
            return
        slots = torch.tensor(moves).to(self.device, non_blocking=True).T
        pages, offsets = slots // PAGE_SIZE, slots % PAGE_SIZE
        for part in codes_and_bounds(cache, attention):
            part[:, :, pages[1], offsets[1]] = part[:, :, pages[0], offsets[0]]

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: Tensor,
        batch: Batch,
        latents: Tensor | None = None,
    ) -> Tensor:
        pools = cache[0], None if attention.latent else cache[1]
        queries = rotary.store(qkv, latents, attention, pools, batch)
        ahead = batch.ahead if attention.sees_ahead else None
        read = (queries, *pools, batch.pages, batch.ancestors, ahead)
        inputs = AttentionInputs(*read, attention.slopes, attention.sinks, float(attention.scale))
        shape, spans, count = self._shape(attention, pools[0], batch), batch.spans, len(batch.spans)
        result = qkv.new_empty(len(qkv), shape.heads, shape.dim)
        if not 0 < batch.longest <= shape.short_rows:
            tiles = count + len(qkv) * shape.group // shape.tile
            attend_long[tiles, attention.kv_heads](inputs, spans, count, result, constant(shape))

        most_queries = shape.short_rows * shape.group
        shape = shape._replace(tile=clamp(next_power_of_2(most_queries), 16, shape.tile))
        programs = count + min(MOST_PARTS.value - 1, len(batch.pages) // FEWEST_PAGES.value)
        parts = [
            qkv.new_empty(programs, shape.short_rows, shape.heads, width, dtype=torch.float32)
            for width in (shape.dim, 2)
        ]
        grid = programs, attention.kv_heads, cdiv(most_queries, shape.tile)
        attend_short[grid](inputs, spans, count, *parts, constant(shape))
        merge_parts[count, shape.heads](spans, count, *parts, result, constant(shape), num_warps=1)
        return result.flatten(1)

    def _shape(self, attention: Attention, pool: Tensor, batch: Batch) -> AttentionShape:
        # Products need 16 a side. Tiles shrink for wide heads, to fit 99 KB of shared memory, and
        # again for float32, whose products use no tensor cores and so many more registers.
        dim, group = attention.latent or attention.head_dim, attention.heads // attention.kv_heads
        dim_block = max(16, next_power_of_2(dim))
        side = clamp(32768 // (dim_block * self.dtype.itemsize**2), 16, 64)
        return AttentionShape(
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            group=group,
            dim=dim,
            dim_block=dim_block,
            rest=attention.head_dim - dim,
            rest_block=max(16, next_power_of_2(attention.head_dim - dim)),
            page_stride=pool.stride(0),
            window=attention.window or 0,
            softcap=attention.softcap or 0.0,
            short_rows=1 if batch.longest == 1 else clamp(SHORT_QUERIES // group, 1, SHORT_ROWS),
            tile=side,
            step=side,
            stages=3 if dim_block * self.dtype.itemsize <= 1024 else 1,
        )
