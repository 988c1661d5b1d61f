"""Products with weights as `stored_rows` lays them out, which are decoded a tile at a time.

Tiles are [outputs, rows]: tensor cores take their left side from registers, where decoding leaves
it, and let their right side be narrow.
"""

import triton
import triton.language as tl

from nereid.ops import quantized, rounding
from nereid.ops.cuda.codes import from_fp8, from_int8, to_int8
from nereid.ops.cuda.overlap import Overlapping, wait_for_inputs

FP8_MOST = tl.constexpr(rounding.FP8_MOST)
STEP_BLOCK = tl.constexpr(quantized.STEP_BLOCK)


@Overlapping
@triton.jit(do_not_specialize=["rows"])
def multiply(
    operands: tl.tuple,
    residual: tl.tensor,
    target: tl.tensor,  # [rows, or their heads or choices; parts of the depth; outputs]
    rows: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Grid: tiles of rows, each with one weight of the stack; tiles of outputs; parts."""
    wait_for_inputs()
    if operands.counts is None:
        index = tl.program_id(0) % SHAPE.stack
        own = tl.program_id(0) // SHAPE.stack * SHAPE.rows + tl.arange(0, SHAPE.rows)
        numbers, is_real = own * SHAPE.stack + index, own < rows
    else:
        index, own, size = _expert_tile(operands.counts, SHAPE)
        if size == 0:
            return
        is_real = own < size
        numbers = tl.load(operands.members + index * rows + own, is_real, 0)
    # Rows and outputs past the end repeat real ones, so that loading them needs no mask.
    sources = tl.where(is_real, numbers // SHAPE.readers, 0).to(tl.int64)
    outputs = tl.program_id(1) * SHAPE.columns + tl.arange(0, SHAPE.columns)
    lines = index.to(tl.int64) * SHAPE.outputs + tl.minimum(outputs, SHAPE.outputs - 1)

    part, parts = tl.program_id(2), tl.num_programs(2)
    steps: tl.constexpr = (SHAPE.inputs + SHAPE.step - 1) // SHAPE.step
    sums = tl.zeros((SHAPE.columns, SHAPE.rows), tl.float32)
    for step in range(part * steps // parts, (part + 1) * steps // parts):
        weights = _load_weights(operands.data, lines, step, SHAPE)
        if operands.x_scales is not None:
            sums += _product_of_codes(operands, weights, lines, sources, step, SHAPE)
        else:
            depths = step * SHAPE.step + tl.arange(0, SHAPE.step)[:, None]
            is_read = depths < SHAPE.inputs
            if operands.order is not None:
                depths = tl.load(operands.order + index * SHAPE.inputs + depths, is_read, 0)
            x = tl.load(operands.x + sources * SHAPE.x_width + depths, is_read, 0.0)
            if operands.scales is not None:
                weights = _decoded(weights, operands, lines, step, SHAPE).to(x.dtype)
            sums = tl.dot(weights, x, sums, input_precision="ieee")

    if operands.bias is not None:  # once for all parts, and before an expert's share scales it
        sums += tl.where(part == 0, tl.load(operands.bias + lines).to(tl.float32), 0.0)[:, None]
    if operands.shares is not None:
        sums *= tl.load(operands.shares + numbers, is_real, 0.0)[None, :]
    at = (numbers.to(tl.int64) * parts + part)[None, :] * SHAPE.target_width + outputs[:, None]
    is_stored = is_real[None, :] & (outputs < SHAPE.outputs)[:, None]
    finish(sums, residual, target, at, is_stored)


@Overlapping
@triton.jit(do_not_specialize=["count"])
def add_parts(
    parts: tl.tensor,  # [rows, count, width]: parts of the depth, or experts' results
    count: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows, blocks of columns. Atomic additions would make results vary between runs."""
    wait_for_inputs()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for part in range(count):
        at = (row * count + part) * WIDTH + columns
        sums += tl.load(parts + at, columns < WIDTH, 0.0).to(tl.float32)
    finish(sums, residual, target, row * WIDTH + columns, columns < WIDTH)


@Overlapping
@triton.jit
def round_inputs(
    source: tl.tensor,
    codes: tl.tensor,  # int8 or fp8, in rows as wide as the source's
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Grid: rows, blocks of `GROUPS` groups."""
    wait_for_inputs()
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    columns = groups * GROUP + tl.arange(0, GROUP)[None, :]
    x = tl.load(source + row * WIDTH + columns, columns < INPUTS, 0.0).to(tl.float32)
    is_int8: tl.constexpr = codes.dtype.element_ty == tl.int8
    peaks = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-30)
    # Neither a maximum nor a code keeps a NaN, which would then go unnoticed.
    peaks += tl.sum(x * 0, 1, keep_dims=True)
    own = tl.div_rn(peaks, 127.0 if is_int8 else FP8_MOST)
    x = tl.div_rn(x, own)
    tl.store(codes + row * WIDTH + columns, to_int8(x) if is_int8 else x, columns < INPUTS)
    tl.store(scales + row * ((INPUTS + GROUP - 1) // GROUP) + groups, own, groups * GROUP < INPUTS)


@triton.jit
def _expert_tile(counts: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """This program's expert, its places in that one's list, and the list's size: 0 if idle."""
    experts = tl.arange(0, SHAPE.stack_block)
    sizes = tl.load(counts + experts, experts < SHAPE.stack, 0)
    tiles = (sizes + SHAPE.rows - 1) // SHAPE.rows
    is_before = tl.cumsum(tiles) <= tl.program_id(0)
    index, tile = tl.sum(is_before.to(tl.int32)), tl.program_id(0) - tl.sum(tiles * is_before)
    size = tl.sum(tl.where(experts == index, sizes, 0))
    return index, tile * SHAPE.rows + tl.arange(0, SHAPE.rows), size


@triton.jit
def _load_weights(
    data: tl.tensor, lines: tl.tensor, step: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Loads a tile as floats, or as a byte for each code, looked up in any codebook."""
    packed: tl.constexpr = 2 if data.dtype.element_ty == tl.uint8 else 1
    width: tl.constexpr = SHAPE.inputs // packed
    columns = step * (SHAPE.step // packed) + tl.arange(0, SHAPE.step // packed)[None, :]
    weights = tl.load(data + lines[:, None] * width + columns, columns < width, 0)
    if packed == 2:
        weights = tl.interleave(weights & 15, weights >> 4).to(tl.int8)
        weights = _look_up(weights, SHAPE) if SHAPE.has_levels else weights - 8
    return weights


@triton.jit
def _look_up(codes: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The codebook is four constant words, so a code costs no load."""
    low = tl.where(codes < 4, SHAPE.levels_0, SHAPE.levels_4)
    high = tl.where(codes < 12, SHAPE.levels_8, SHAPE.levels_12)
    return (tl.where(codes < 8, low, high) >> (codes.to(tl.int32) & 3) * 8).to(tl.int8)


@triton.jit
def load_scales(
    operands: tl.tuple, lines: tl.tensor, depths: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """Loads the scales at these depths, and the offsets as the weight of the code 0."""
    each: tl.constexpr = 2 if SHAPE.has_offsets and not SHAPE.zero_points else 1
    depths = tl.minimum(depths, SHAPE.inputs - 1)
    at = (lines * (SHAPE.inputs // SHAPE.group) + depths // SHAPE.group) * each
    if SHAPE.has_steps:
        blocks: tl.constexpr = (SHAPE.inputs + STEP_BLOCK - 1) // STEP_BLOCK
        floats = operands.scales + (lines * blocks + depths // STEP_BLOCK) * each
    else:
        floats = operands.scales + at
    scales, offsets = _load_number(floats, operands, at, SHAPE), 0.0
    if SHAPE.zero_points:
        offsets = scales * (SHAPE.bias - (tl.load(operands.group_bytes + at).to(tl.int32) & 255))
    elif SHAPE.has_offsets:
        offsets = _load_number(floats + 1, operands, at + 1, SHAPE) + scales * SHAPE.bias
    return scales, offsets


@triton.jit
def _load_number(
    floats: tl.tensor, operands: tl.tuple, at: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """A scale or an offset: a float, times the step that is `at` that place, if it has one."""
    number = tl.load(floats).to(tl.float32)
    if SHAPE.has_steps:
        steps = tl.load(operands.group_bytes + at)
        number *= from_fp8(steps) if SHAPE.has_fp8_steps else from_int8(steps)
    return number


@triton.jit
def _decoded(
    codes: tl.tensor, operands: tl.tuple, lines: tl.tensor, step: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    groups: tl.constexpr = SHAPE.step // SHAPE.unit
    depths = step * SHAPE.step + tl.arange(0, groups)[None, :, None] * SHAPE.unit
    own, offsets = load_scales(operands, lines[:, None, None], depths, SHAPE)
    values = from_fp8(codes) if SHAPE.is_fp8 else from_int8(codes)
    values = values.reshape(SHAPE.columns, groups, SHAPE.unit) * own
    if SHAPE.has_offsets:
        values += offsets
    return values.reshape(SHAPE.columns, SHAPE.step)


@triton.jit
def _product_of_codes(
    operands: tl.tuple,
    codes: tl.tensor,
    lines: tl.tensor,
    sources: tl.tensor,
    step: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """One product for each unit of the step, with zeros for the other units' inputs.

    A product of bytes is at least 32 deep, and memory is read best in longer runs than that.
    """
    if SHAPE.is_fp8:
        codes = codes.to(tl.float8e4nv, bitcast=True)
    x_groups: tl.constexpr = (SHAPE.inputs + SHAPE.x_group - 1) // SHAPE.x_group
    depths = step * SHAPE.step + tl.arange(0, SHAPE.step)[:, None]
    sums = tl.zeros((SHAPE.columns, SHAPE.rows), tl.float32)
    for unit in tl.static_range(SHAPE.step // SHAPE.unit):
        first = step * SHAPE.step + unit * SHAPE.unit
        is_read = (depths >= first) & (depths < first + SHAPE.unit) & (depths < SHAPE.inputs)
        x = tl.load(operands.x + sources * SHAPE.x_width + depths, is_read, 0.0)
        own, offsets = load_scales(operands, lines[:, None], first, SHAPE)
        product = tl.dot(codes, x).to(tl.float32) * own
        if SHAPE.has_offsets:
            product += offsets * tl.sum(x.to(tl.float32), 0)[None, :]
        x_group = tl.minimum(first // SHAPE.x_group, x_groups - 1)
        sums += product * tl.load(operands.x_scales + sources * x_groups + x_group)[None, :]
    return sums


@triton.jit
def finish(
    sums: tl.tensor, residual: tl.tensor, target: tl.tensor, at: tl.tensor, is_stored: tl.tensor
) -> None:
    if residual is not None:
        sums += tl.load(residual + at, is_stored, 0.0).to(tl.float32)
    tl.store(target + at, sums, is_stored)
