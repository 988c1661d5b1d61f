"""Kernels that treat each row alone. They compute in float32, and round once."""

import triton
import triton.language as tl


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
    GROUP_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, kv heads. Each program has a key, a value, and the queries that read them."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    members, dims = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    in_head = dims < DIM
    in_group = (members < GROUP) & in_head
    query_at, key_at = (kv_head * GROUP + members) * DIM + dims, kv_head * DIM + dims

    qkv += row * (GROUP + 2) * KV_HEADS * DIM
    query = tl.load(qkv + query_at, in_group, 0.0).to(tl.float32)
    key = tl.load(qkv + GROUP * KV_HEADS * DIM + key_at, in_head, 0.0).to(tl.float32)
    value = tl.load(qkv + (GROUP + 1) * KV_HEADS * DIM + key_at, in_head)
    if query_gain is not None:
        query = _normed(query, query_gain, query_bias, QUERY_EPS, QUERY_CENTERED, DIM)
        key = _normed(key, key_gain, key_bias, KEY_EPS, KEY_CENTERED, DIM)
    if rotary is not None:
        cosines = rotary + tl.load(positions + row).to(tl.int64) * DIM + dims % (DIM // 2)
        cos, sin = tl.load(cosines).to(tl.float32), tl.load(cosines + DIM // 2).to(tl.float32)
        query, key = _rotated(query, cos, sin, DIM), _rotated(key, cos, sin, DIM)

    tl.store(queries + row * GROUP * KV_HEADS * DIM + query_at, query, in_group)
    cache_at = tl.load(slots + row).to(tl.int64) * KV_HEADS * DIM + key_at
    tl.store(keys + cache_at, key, in_head)
    tl.store(values + cache_at, value, in_head)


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
def _rotated(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    dims = tl.arange(0, x.shape[1])[None, :]
    partners = tl.gather(x, tl.broadcast_to((dims + DIM // 2) % DIM, x.shape), 1)
    return x * cos + partners * tl.where(dims < DIM // 2, -sin, sin)
