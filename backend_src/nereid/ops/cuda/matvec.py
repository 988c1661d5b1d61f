"""The product of one row, which is bound by reading the weights and needs no tensor cores.

A program loads a few whole lines of the weights into registers at once, before its input is
ready. So memory stays busy while the small kernels between two products run.
"""

import triton
import triton.language as tl

from nereid.ops.cuda.matmul import finish, load_scales
from nereid.ops.cuda.overlap import Overlapping, wait_for_inputs

# The bits of a small integer are a subnormal float, the integer times 2^-149. Inputs are raised
# by this many powers of two, so that their products with those are normal.
RAISED = tl.constexpr(85)
# A thread loads 16 bytes at a time: these many words of codes, or these many inputs.
WORDS, INPUTS = tl.constexpr(4), tl.constexpr(8)


@Overlapping
@triton.jit
def multiply_row(
    operands: tl.tuple, residual: tl.tensor, target: tl.tensor, SHAPE: tl.constexpr
) -> None:
    """Grid: tiles of outputs. `SHAPE.step` covers all the inputs."""
    outputs = tl.program_id(0) * SHAPE.columns + tl.arange(0, SHAPE.columns)
    lines = tl.minimum(outputs, SHAPE.outputs - 1).to(tl.int64)[:, None]
    if operands.scales is None:
        depths = tl.arange(0, SHAPE.step)[None, :]
        at, is_read = operands.data + lines * SHAPE.inputs + depths, depths < SHAPE.inputs
        weights = tl.load(at, is_read, 0.0, cache_modifier=".cg")
        wait_for_inputs()
        x = tl.load(operands.x + depths, is_read, 0.0)
        products = weights.to(tl.float32) * x.to(tl.float32)
    else:
        products = _products_of_units(operands, lines, SHAPE)
    sums = tl.sum(products, 1)
    if operands.bias is not None:
        sums += tl.load(operands.bias + outputs, outputs < SHAPE.outputs).to(tl.float32)
    finish(sums, residual, target, outputs, outputs < SHAPE.outputs)


@triton.jit
def _products_of_units(operands: tl.tuple, lines: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """[lines, units], where a unit is one thread's words. A code costs a mask and a product."""
    in_word: tl.constexpr = SHAPE.unit // WORDS
    bits: tl.constexpr = 32 // in_word
    units = tl.arange(0, SHAPE.step // SHAPE.unit)[None, :]
    is_read = (units < SHAPE.inputs // SHAPE.unit)[:, :, None]
    at = (lines * (SHAPE.inputs // SHAPE.unit) + units)[:, :, None] * WORDS + tl.arange(0, WORDS)
    words = tl.load(
        operands.data.to(tl.pointer_type(tl.int32)) + at, is_read, 0, cache_modifier=".cg"
    )
    scales, offsets = load_scales(operands, lines, units * SHAPE.unit, SHAPE)
    wait_for_inputs()

    x = ()
    for first in tl.static_range(0, SHAPE.unit, INPUTS):
        depths = units[:, :, None] * SHAPE.unit + first + tl.arange(0, INPUTS)
        x += _unbind(tl.load(operands.x + depths, is_read, 0.0))
    words = _unbind(words ^ -0x7F7F7F80 if bits == 8 else words)  # unsigned, as half bytes are
    sums, total = tl.zeros(words[0].shape, tl.float32), tl.zeros(units.shape, tl.float32)
    for place in tl.static_range(SHAPE.unit):
        half = words[place // in_word] >> place * bits % 32 // 16 * 16
        codes = (half & (2**bits - 1 << place * bits % 16)).to(tl.float32, bitcast=True)
        sums += codes * (x[place].to(tl.float32) * 2.0 ** (RAISED - place * bits % 16))
        total += x[place].to(tl.float32)
    return scales * (sums * 2.0 ** (149 - RAISED) - 2 ** (bits - 1) * total) + offsets * total


@triton.jit
def _unbind(x: tl.tensor) -> tl.tuple:
    """The slices along the last of three axes."""
    if x.shape[2] == 2:
        slices = x.split()
    else:
        even, odd = x.reshape(x.shape[0], x.shape[1], x.shape[2] // 2, 2).split()
        evens, odds, slices = _unbind(even), _unbind(odd), ()
        for index in tl.static_range(x.shape[2] // 2):
            slices += (evens[index], odds[index])
    return slices
