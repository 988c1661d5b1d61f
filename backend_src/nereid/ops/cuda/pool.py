"""How keys or values lie in their pool.

A page is [slots, kv heads, width]. In int8 it is that many codes, and then a byte for each head
with the reference's logarithm of a bound. Keeping those apart leaves the codes aligned.

Pages need not be adjacent: where page tables differ in their heads, other layers lie between.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nereid.ops import interface
from nereid.ops.cuda.codes import from_int8, to_int8

PAGE_SIZE = tl.constexpr(interface.PAGE_SIZE)


def codes_and_bounds(cache: Tensor, attention: interface.Attention) -> list[Tensor]:
    """Views of an int8 cache, as [..., pages, slots, kv heads, width or 1]."""
    heads = interface.PAGE_SIZE, attention.kv_heads
    parts = cache.tensor_split([heads[0] * heads[1] * attention.head_dim], -1)
    return [torch.unflatten(part, -1, (*heads, -1)) for part in parts]


@triton.jit
def write(pool: tl.tensor, slot: tl.tensor, x: tl.tensor, SHAPE: tl.constexpr) -> None:
    """Stores a head in its slot. `x` is [1, block], with zeros past the head's end."""
    head, bound_at = _locate(pool, slot // PAGE_SIZE, slot, SHAPE.dim, SHAPE)
    if pool.dtype.element_ty == tl.int8:
        bound = tl.ceil(tl.log2(tl.maximum(tl.max(tl.abs(x)), 2.0**-16)) * 8)
        bound = tl.minimum(bound, 127.0)
        tl.store(bound_at, bound.to(tl.int8))
        x = to_int8(x / _scale(bound))
    dims = tl.arange(0, x.shape[1])[None, :]
    tl.store(head + dims, x, dims < SHAPE.dim)


@triton.jit
def read(
    pool: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    is_filled: tl.tensor,
    dims: tl.tensor,
    END: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Loads a kv head as [slots, dims], with zeros from `END` on.

    Zeros also stand for unfilled slots, which may hold NaN: a weight of 0 would not hide that.
    """
    heads, bounds = _locate(pool, pages, slots, SHAPE.dim + SHAPE.rest, SHAPE)
    x = tl.load(heads[:, None] + dims, is_filled[:, None] & (dims < END), 0)
    if pool.dtype.element_ty == tl.int8:
        x = from_int8(x) * _scale(from_int8(tl.load(bounds, is_filled, 0)))[:, None]
    return x


@triton.jit
def _locate(
    pool: tl.tensor, pages: tl.tensor, slots: tl.tensor, WIDTH: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tuple:
    """Gives the addresses of the kv head on the grid's second axis, and of its bound."""
    heads = slots % PAGE_SIZE * SHAPE.kv_heads + tl.program_id(1)
    pool += pages.to(tl.int64) * SHAPE.page_stride
    return pool + heads * WIDTH, pool + PAGE_SIZE * SHAPE.kv_heads * WIDTH + heads


@triton.jit
def _scale(bounds: tl.tensor) -> tl.tensor:
    return tl.exp2(bounds / 8) / 127
