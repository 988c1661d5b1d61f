"""What comes before attention: norms and rotary positions of heads, and the write to the pool."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from nereid.ops.cuda.launching import clamp, constant
from nereid.ops.cuda.overlap import Overlapping, wait_for_inputs
from nereid.ops.cuda.pool import write
from nereid.ops.cuda.rowwise import norm_arguments, normed
from nereid.ops.interface import Attention, Batch


class HeadShape(NamedTuple):
    """The sizes that `rotate_and_store` is compiled for."""

    kv_heads: int
    group: int  # queries of a kv head
    group_block: int
    dim: int
    dim_block: int
    normed: int  # how much of a query's or key's start its norm covers
    rotary_start: int
    rotary_width: int
    qkv_width: int
    page_stride: int


def store(
    qkv: Tensor,
    latents: Tensor | None,
    attention: Attention,
    pools: tuple[Tensor, Tensor | None],
    batch: Batch,
) -> Tensor:
    """Caches the keys and values, if the layer has its own, and gives the queries."""
    group, dim_block = attention.heads // attention.kv_heads, next_power_of_2(attention.head_dim)
    shape = HeadShape(
        kv_heads=attention.kv_heads,
        group=group,
        group_block=clamp(4096 // dim_block, 1, next_power_of_2(group)),
        dim=attention.head_dim,
        dim_block=dim_block,
        normed=attention.latent or attention.head_dim,
        rotary_start=attention.latent or 0,
        rotary_width=0 if attention.rotary is None else attention.rotary.shape[1],
        qkv_width=qkv.shape[1],
        page_stride=pools[0].stride(0),
    )
    queries = qkv.new_empty(len(qkv), attention.heads, shape.dim)
    norms = attention.query_norm, attention.key_norm, attention.value_norm
    rotate_and_store[len(qkv), shape.kv_heads, cdiv(group, shape.group_block)](
        *(qkv.contiguous(), None if latents is None else latents.contiguous(), queries),
        *((None, None) if attention.shares_kv else pools),
        *(batch.slots, batch.positions, attention.rotary, attention.query_scales),
        *map(norm_arguments, norms),
        constant(shape),
        num_warps=clamp(shape.group_block * dim_block // 512, 1, 8),
    )
    return queries


@Overlapping
@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    latents: tl.tensor,
    queries: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rotary: tl.tensor,
    query_scales: tl.tensor,
    query_norm: tl.tuple,
    key_norm: tl.tuple,
    value_norm: tl.tuple,
    SHAPE: tl.constexpr,
) -> None:
    """Grid: rows, kv heads, blocks of their queries. The first block also has the key and value."""
    wait_for_inputs()
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    heads: tl.constexpr = SHAPE.group * SHAPE.kv_heads
    members = tl.program_id(2) * SHAPE.group_block + tl.arange(0, SHAPE.group_block)[:, None]
    dims = tl.arange(0, SHAPE.dim_block)[None, :]
    query_at, in_head = (kv_head * SHAPE.group + members) * SHAPE.dim + dims, dims < SHAPE.dim
    in_group, position = (members < SHAPE.group) & in_head, tl.load(positions + row).to(tl.int64)
    qkv += row * SHAPE.qkv_width

    query = tl.load(qkv + query_at, in_group, 0.0).to(tl.float32)
    query = _positioned(query, query_norm, rotary, position, SHAPE)
    if query_scales is not None:
        query *= tl.load(query_scales + position)
    tl.store(queries + row * heads * SHAPE.dim + query_at, query, in_group)

    if key_pool is not None and tl.program_id(2) == 0:
        if latents is None:
            key_at = qkv + (heads + kv_head) * SHAPE.dim + dims
        else:
            key_at = latents + row * SHAPE.dim + dims
        key, slot = tl.load(key_at, in_head, 0.0).to(tl.float32), tl.load(slots + row)
        write(key_pool, slot, _positioned(key, key_norm, rotary, position, SHAPE), SHAPE)
        if value_pool is not None:
            value = tl.load(key_at + SHAPE.kv_heads * SHAPE.dim, in_head, 0.0).to(tl.float32)
            if value_norm is not None:
                value = normed(value, value_norm, 0, SHAPE.dim)
            write(value_pool, slot, value, SHAPE)


@triton.jit
def _positioned(
    x: tl.tensor, norm: tl.tuple, rotary: tl.tensor, position: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Norms queries or a key, and rotates them to their position."""
    if norm is not None:
        is_normed = tl.arange(0, SHAPE.dim_block)[None, :] < SHAPE.normed
        x = tl.where(is_normed, normed(tl.where(is_normed, x, 0.0), norm, 0, SHAPE.normed), x)
    if rotary is not None:
        angles = rotary + position * SHAPE.rotary_width
        x = _rotated(x, angles, SHAPE.rotary_start, SHAPE.rotary_width // 2)
    return x


@triton.jit
def _rotated(x: tl.tensor, angles: tl.tensor, START: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, x.shape[1])[None, :]
    is_rotated, is_low = (dims >= START) & (dims < START + 2 * HALF), dims < START + HALF
    pairs = tl.where(is_rotated, (dims - START) % HALF, 0)
    cos, sin = tl.load(angles + pairs).to(tl.float32), tl.load(angles + HALF + pairs).to(tl.float32)
    partners = tl.gather(x, tl.broadcast_to(pairs + START + is_low * HALF, x.shape), 1)
    return tl.where(is_rotated, x * cos + partners * tl.where(is_low, -sin, sin), x)
