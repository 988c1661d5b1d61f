"""Kernels of recurrent layers, and their launches.

A program takes one sequence's rows in order, and keeps a block of its state in registers. It
touches the state's slots only where `Batch.state_slots` says. No two programs have the same block
of a slot that is written, so they need no order among themselves.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from nereid.ops import recurrence
from nereid.ops import state_slots as slot_marks
from nereid.ops.cuda.attention import FIRST_ROW, ROWS, SPAN_FIELDS
from nereid.ops.cuda.launching import clamp, constant
from nereid.ops.cuda.overlap import Overlapping, wait_for_inputs
from nereid.ops.interface import Batch, Convolution, Recurrence

NO_SLOT = tl.constexpr(slot_marks.NO_SLOT)
ZERO_STATE = tl.constexpr(slot_marks.ZERO_STATE)
UNIT_LENGTH_EPS = tl.constexpr(recurrence.UNIT_LENGTH_EPS)

CHANNEL_BLOCK = 128  # one for each thread of a program
# How many numbers of a recurrence's state a program holds. With this many, several programs fit
# in a multiprocessor's registers.
STATE_BLOCK = 2048


class RecurrenceShape(NamedTuple):
    """The sizes that `recur_rows` is compiled for."""

    heads: int
    key_heads: int
    key_dim: int
    key_block: int
    value_dim: int
    value_block: int
    qkv_width: int
    steps_width: int
    slot_stride: int


def convolve(x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
    assert batch.state_slots is not None
    (taps, channels), result = convolution.weight.shape, x.new_empty(x.shape)
    convolve_rows[len(batch.spans), cdiv(channels, CHANNEL_BLOCK)](
        *(x.contiguous(), convolution.weight.contiguous(), convolution.bias, result),
        *(states, batch.spans, batch.state_slots, states.stride(0)),
        *(convolution.silu, taps, next_power_of_2(taps), channels, CHANNEL_BLOCK),
    )
    return result


def recur(qkv: Tensor, steps: Tensor, layer: Recurrence, states: Tensor, batch: Batch) -> Tensor:
    assert batch.state_slots is not None
    key_block = next_power_of_2(layer.key_dim)
    shape = RecurrenceShape(
        heads=layer.heads,
        key_heads=layer.key_heads,
        key_dim=layer.key_dim,
        key_block=key_block,
        value_dim=layer.value_dim,
        value_block=clamp(STATE_BLOCK // key_block, 1, next_power_of_2(layer.value_dim)),
        qkv_width=qkv.shape[1],
        steps_width=steps.shape[1],
        slot_stride=states.stride(0),
    )
    result = qkv.new_empty(len(qkv), layer.heads * layer.value_dim)
    recur_rows[len(batch.spans), layer.heads, cdiv(layer.value_dim, shape.value_block)](
        *(qkv.contiguous(), steps.contiguous(), layer.rates, layer.step_bias, layer.skip, result),
        *(states, batch.spans, batch.state_slots, constant(shape)),
    )
    return result


@Overlapping
@triton.jit
def convolve_rows(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    states: tl.tensor,
    spans: tl.tensor,
    state_slots: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    SILU: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: spans, blocks of channels. The window is the state, and then the row itself."""
    wait_for_inputs()
    taps = tl.arange(0, TAP_BLOCK)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, is_real = taps * CHANNELS + channels, channels < CHANNELS
    weights = tl.load(weight + at, is_real & (taps < TAPS), 0.0)
    biases = 0.0 if bias is None else tl.load(bias + channels, is_real, 0.0)
    in_state = is_real & (taps < TAPS - 1)
    next_taps = tl.broadcast_to(tl.minimum(taps + 1, TAP_BLOCK - 1), at.shape)

    window = tl.zeros(at.shape, tl.float32)
    first_row, rows = _rows_of_span(spans)
    for index in range(rows):
        row = first_row + index
        read, write = tl.load(state_slots + 2 * row), tl.load(state_slots + 2 * row + 1)
        x = tl.load(source + row * CHANNELS + channels, is_real, 0.0).to(tl.float32)
        if read != NO_SLOT:
            window = _load_state(states, read, SLOT_STRIDE, at, in_state)
        window = tl.where(taps == TAPS - 1, x, window)
        sums = tl.sum(window * weights, 0, keep_dims=True) + biases
        if SILU:
            sums *= tl.sigmoid(sums)
        tl.store(target + row * CHANNELS + channels, sums, is_real)
        window = tl.gather(window, next_taps, 0)
        if write != NO_SLOT:
            _store_state(states, write, SLOT_STRIDE, at, in_state, window)


@Overlapping
@triton.jit
def recur_rows(
    qkv: tl.tensor,
    steps: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,  # None for the delta rule
    target: tl.tensor,
    states: tl.tensor,
    spans: tl.tensor,
    state_slots: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Grid: spans, heads, blocks of a value. A column of the state needs no other column."""
    wait_for_inputs()
    head = tl.program_id(1)
    key_dims = tl.arange(0, SHAPE.key_block)[:, None]
    value_dims = tl.program_id(2) * SHAPE.value_block + tl.arange(0, SHAPE.value_block)[None, :]
    in_key, in_value = key_dims < SHAPE.key_dim, value_dims < SHAPE.value_dim
    query_at = head // (SHAPE.heads // SHAPE.key_heads) * SHAPE.key_dim + key_dims
    key_at = SHAPE.key_heads * SHAPE.key_dim + query_at
    output_at = head * SHAPE.value_dim + value_dims
    value_at = 2 * SHAPE.key_heads * SHAPE.key_dim + output_at
    at = (head * SHAPE.key_dim + key_dims) * SHAPE.value_dim + value_dims
    rate, bias = tl.load(rates + head), tl.load(step_bias + head)
    skip_gain = 0.0 if skip is None else tl.load(skip + head)

    state = tl.zeros(at.shape, tl.float32)
    first_row, rows = _rows_of_span(spans)
    for index in range(rows):
        # A row's loads come before its branches, so that they are all in flight together.
        row = first_row + index
        read, write = tl.load(state_slots + 2 * row), tl.load(state_slots + 2 * row + 1)
        inputs, step = qkv + row * SHAPE.qkv_width, steps + row * SHAPE.steps_width + head
        query = tl.load(inputs + query_at, in_key, 0.0).to(tl.float32)
        key = tl.load(inputs + key_at, in_key, 0.0).to(tl.float32)
        value = tl.load(inputs + value_at, in_value, 0.0).to(tl.float32)
        if skip is None:
            beta = tl.load(step + SHAPE.heads).to(tl.float32)
        dt = _softplus(tl.load(step).to(tl.float32) + bias)
        if read != NO_SLOT:
            state = _load_state(states, read, SHAPE.slot_stride, at, in_key & in_value)

        state *= tl.exp(rate * dt)
        if skip is None:
            query, key = _unit_length(query) * SHAPE.key_dim**-0.5, _unit_length(key)
            state += key * (tl.sigmoid(beta) * (value - tl.sum(key * state, 0, keep_dims=True)))
            output = tl.sum(query * state, 0, keep_dims=True)
        else:
            state += key * (dt * value)
            output = tl.sum(query * state, 0, keep_dims=True) + skip_gain * value
        tl.store(target + row * (SHAPE.heads * SHAPE.value_dim) + output_at, output, in_value)
        if write != NO_SLOT:
            _store_state(states, write, SHAPE.slot_stride, at, in_key & in_value, state)


@triton.jit
def _rows_of_span(spans: tl.tensor) -> tl.tuple:
    """The first row and the count of rows, of the span on the grid's first axis."""
    span = spans + tl.program_id(0) * SPAN_FIELDS
    return tl.load(span + FIRST_ROW).to(tl.int64), tl.load(span + ROWS)


@triton.jit
def _load_state(
    states: tl.tensor, slot: tl.tensor, STRIDE: tl.constexpr, at: tl.tensor, is_real: tl.tensor
) -> tl.tensor:
    return tl.load(states + slot.to(tl.int64) * STRIDE + at, is_real & (slot != ZERO_STATE), 0.0)


@triton.jit
def _store_state(
    states: tl.tensor,
    slot: tl.tensor,
    STRIDE: tl.constexpr,
    at: tl.tensor,
    is_real: tl.tensor,
    state: tl.tensor,
) -> None:
    # One thread may load a number that another stores. The first barrier lets earlier rows finish
    # reading this slot, and the second shows the new state to the rows of a tree that read it.
    tl.debug_barrier()
    tl.store(states + slot.to(tl.int64) * STRIDE + at, state, is_real)
    tl.debug_barrier()


@triton.jit
def _unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0, keep_dims=True) + UNIT_LENGTH_EPS)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The last term restores what adding 1 rounds away, as the interpreter has no `log1p`."""
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    return tl.maximum(x, 0.0) + tl.log(rounded) + (small - (rounded - 1)) / rounded
