"""Kernels that treat each row alone. They compute in float32, and round once."""

import triton
import triton.language as tl

from nereid.ops.cuda.pool import write


@triton.jit
def normalize(
    source: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    EPS: tl.constexpr,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows."""
    columns = tl.arange(0, BLOCK)[None, :]
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(source + at, columns < WIDTH, 0.0).to(tl.float32)
    x = _normed(x, gain, bias, EPS, CENTERED, WIDTH)
    if residual is not None:
        x += tl.load(residual + at, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(target + at, x, columns < WIDTH)


@triton.jit
def activate(
    source: tl.tensor,
    target: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, blocks of columns. `WIDTH` is the target's."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source += row * (2 * WIDTH if GATED else WIDTH) + columns
    x = tl.load(source, columns < WIDTH, 0.0).to(tl.float32)
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid((8 / 3.141592653589793) ** 0.5 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(ACTIVATION == "gelu")
        x *= 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
    if GATED:
        x *= tl.load(source + WIDTH, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(target + row * WIDTH + columns, x, columns < WIDTH)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    latents: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    rotary: tl.tensor,
    query_gain: tl.tensor,
    query_bias: tl.tensor,
    QUERY_EPS: tl.constexpr,
    QUERY_CENTERED: tl.constexpr,
    key_gain: tl.tensor,
    key_bias: tl.tensor,
    KEY_EPS: tl.constexpr,
    KEY_CENTERED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    NORMED: tl.constexpr,  # of a key, from its start
    ROTATED: tl.constexpr,  # of a query or a key, up to its end
    GROUP_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, kv heads, blocks of their queries. The first block also has the key and value."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    members = tl.program_id(2) * GROUP_BLOCK + tl.arange(0, GROUP_BLOCK)[:, None]
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    query_at, in_group = (kv_head * GROUP + members) * DIM + dims, (members < GROUP) & (dims < DIM)
    if latents is None:
        qkv += row * (GROUP + 2) * KV_HEADS * DIM
        key_at = qkv + (GROUP * KV_HEADS + kv_head) * DIM + dims
    else:
        qkv += row * GROUP * DIM
        key_at = latents + row * DIM + dims

    query = tl.load(qkv + query_at, in_group, 0.0).to(tl.float32)
    if query_gain is not None:
        query = _normed(query, query_gain, query_bias, QUERY_EPS, QUERY_CENTERED, DIM)
    if rotary is not None:
        rotary += tl.load(positions + row).to(tl.int64) * ROTATED
        query = _rotated(query, rotary, DIM - ROTATED, ROTATED // 2)
    tl.store(queries + row * GROUP * KV_HEADS * DIM + query_at, query, in_group)

    if tl.program_id(2) == 0:
        key, slot = tl.load(key_at, dims < DIM, 0.0).to(tl.float32), tl.load(slots + row)
        if key_gain is not None:
            start = tl.where(dims < NORMED, key, 0.0)
            start = _normed(start, key_gain, key_bias, KEY_EPS, KEY_CENTERED, NORMED)
            key = tl.where(dims < NORMED, start, key)
        if rotary is not None:
            key = _rotated(key, rotary, DIM - ROTATED, ROTATED // 2)
        write(keys, slot, key, KV_HEADS, DIM)
        if values is not None:
            value = tl.load(key_at + KV_HEADS * DIM, dims < DIM, 0.0).to(tl.float32)
            write(values, slot, value, KV_HEADS, DIM)


@triton.jit
def _normed(
    x: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    EPS: tl.constexpr,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`x` is [rows, block], with zeros past `WIDTH`."""
    columns = tl.arange(0, x.shape[1])[None, :]
    if CENTERED:
        x = tl.where(columns < WIDTH, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + EPS)
    x *= tl.load(gain + columns, columns < WIDTH, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    return x


@triton.jit
def _rotated(x: tl.tensor, angles: tl.tensor, START: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, x.shape[1])[None, :]
    is_rotated, is_low = (dims >= START) & (dims < START + 2 * HALF), dims < START + HALF
    pairs = tl.where(is_rotated, (dims - START) % HALF, 0)
    cos, sin = tl.load(angles + pairs).to(tl.float32), tl.load(angles + HALF + pairs).to(tl.float32)
    partners = tl.gather(x, tl.broadcast_to(START + pairs + is_low * HALF, x.shape), 1)
    return tl.where(is_rotated, x * cos + partners * tl.where(is_low, -sin, sin), x)
