"""Norms and activations, which treat each row alone. They compute in float32, and round once."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nereid.ops.cuda.overlap import Overlapping, wait_for_inputs
from nereid.ops.interface import Norm


class NormArguments(NamedTuple):
    """A `Norm` in the form that a kernel can take."""

    gain: Tensor
    bias: Tensor | None
    eps: tl.constexpr
    centered: tl.constexpr


def norm_arguments(norm: Norm | None) -> NormArguments | None:
    if norm is None:
        return None
    return NormArguments(norm.gain, norm.bias, tl.constexpr(norm.eps), tl.constexpr(norm.centered))


@Overlapping
@triton.jit
def normalize(
    source: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    norm: tl.tuple,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: the groups of every row. `WIDTH` is a group's."""
    wait_for_inputs()
    columns = tl.arange(0, BLOCK)[None, :]
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(source + at, columns < WIDTH, 0.0).to(tl.float32)
    x = normed(x, norm, tl.program_id(0) % GROUPS * WIDTH, WIDTH)
    if residual is not None:
        x += tl.load(residual + at, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(target + at, x, columns < WIDTH)


@Overlapping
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
    wait_for_inputs()
    row, columns = _row_and_columns(BLOCK)
    source += row * (2 * WIDTH if GATED else WIDTH) + columns
    x = _activated(tl.load(source, columns < WIDTH, 0.0).to(tl.float32), ACTIVATION)
    if GATED:
        x *= tl.load(source + WIDTH, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(target + row * WIDTH + columns, x, columns < WIDTH)


@Overlapping
@triton.jit
def clamped_swiglu(
    source: tl.tensor,
    target: tl.tensor,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, blocks of columns. `WIDTH` is the target's."""
    wait_for_inputs()
    row, columns = _row_and_columns(BLOCK)
    source += row * 2 * WIDTH + columns
    x = tl.load(source, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(source + WIDTH, columns < WIDTH, 0.0).to(tl.float32)
    # A GPU's minimum and maximum would hide a NaN.
    x = tl.where(x > LIMIT, LIMIT, x)
    up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    tl.store(target + row * WIDTH + columns, x * tl.sigmoid(x * ALPHA) * (up + 1), columns < WIDTH)


@Overlapping
@triton.jit
def gate(
    source: tl.tensor,
    gates: tl.tensor,
    target: tl.tensor,
    ACTIVATION: tl.constexpr,
    ONE_GATE: tl.constexpr,  # for the whole row
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, blocks of columns."""
    wait_for_inputs()
    row, columns = _row_and_columns(BLOCK)
    at = row * WIDTH + columns
    own = tl.load(gates + row) if ONE_GATE else tl.load(gates + at, columns < WIDTH, 0.0)
    x = tl.load(source + at, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(target + at, x * _activated(own.to(tl.float32), ACTIVATION), columns < WIDTH)


@triton.jit
def normed(x: tl.tensor, norm: tl.tuple, first_gain: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Applies a norm to `x`, which is [rows, block] with zeros past `WIDTH`."""
    columns = tl.arange(0, x.shape[1])[None, :]
    if norm.centered:
        x = tl.where(columns < WIDTH, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + norm.eps)
    x *= tl.load(norm.gain + first_gain + columns, columns < WIDTH, 0.0).to(tl.float32)
    if norm.bias is not None:
        x += tl.load(norm.bias + first_gain + columns, columns < WIDTH, 0.0).to(tl.float32)
    return x


@triton.jit
def _row_and_columns(BLOCK: tl.constexpr) -> tl.tuple:
    return tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid((8 / 3.141592653589793) ** 0.5 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    else:
        tl.static_assert(ACTIVATION == "identity")
    return x
