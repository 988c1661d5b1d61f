"""Launches the kernels of products, for one weight, a weight for each head, or experts."""

import struct
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from nereid.ops.cuda.launching import clamp, constant
from nereid.ops.cuda.matmul import add_parts, multiply, round_inputs
from nereid.ops.cuda.matvec import multiply_row
from nereid.ops.cuda.routing import route
from nereid.ops.interface import Matrix, Routing
from nereid.ops.quantized import Format
from nereid.ops.rounding import INPUT_GROUP
from nereid.ops.stored_rows import CodedMatrix

# With fewer programs than this the depth is split. Tiles of few rows share a multiprocessor.
ENOUGH_PROGRAMS, ENOUGH_SMALL_PROGRAMS = 128, 512
LEAST_DEPTH = 512  # of a part
FEW_ROWS = 16
BLOCK = 1024
LONGEST_LINE = 32768  # of weights, for `multiply_row`
MOST_WARPS, LOADS_A_THREAD = 8, 8
FLOATS = Format(16, 0)


class ExpertAssignments(NamedTuple):
    """Which rows each expert takes. A row's choices are numbered row * chosen + turn."""

    counts: Tensor  # [experts]
    members: Tensor  # [experts, rows]: each expert's choices, in any order
    shares: Tensor  # [choices]


class RoutingConstants(NamedTuple):
    """What `route` is compiled for."""

    chosen: int
    sigmoid: bool
    normalized: bool
    scale: float
    groups: int
    group_block: int
    size: int  # of a group
    size_block: int
    chosen_groups: int
    group_top: int


class Operands(NamedTuple):
    """What `multiply` reads. The last three are for experts."""

    x: Tensor
    x_scales: Tensor | None  # if it is in codes
    data: Tensor
    scales: Tensor | None
    group_bytes: Tensor | None
    order: Tensor | None  # unless `x` is in that order already
    bias: Tensor | None
    counts: Tensor | None = None
    members: Tensor | None = None
    shares: Tensor | None = None


class Tiling(NamedTuple):
    """What a product is compiled for."""

    outputs: int
    inputs: int
    stack: int  # of weights
    stack_block: int
    group: int  # inputs that share a scale of the weight
    has_offsets: bool
    zero_points: bool
    has_steps: bool
    has_fp8_steps: bool
    bias: int  # what makes a code unsigned
    is_fp8: bool
    has_levels: bool
    levels_0: int  # a word of the codebook: the four bytes from this code on
    levels_4: int
    levels_8: int
    levels_12: int
    x_group: int  # inputs that share a scale of `x`
    x_width: int
    target_width: int
    readers: int  # choices that read the same row of `x`
    rows: int  # in a program
    columns: int  # in a program
    step: int  # inputs that it takes at once
    unit: int  # of those, how many share all their scales


def choose(logits: Tensor, routing: Routing) -> ExpertAssignments:
    rows, count = logits.shape
    choices = ExpertAssignments(
        logits.new_zeros(count, dtype=torch.int32),
        logits.new_empty(count, rows, dtype=torch.int32),
        logits.new_empty(rows * routing.chosen, dtype=torch.float32),
    )
    groups, size = routing.groups, count // routing.groups
    constants = RoutingConstants(
        *(routing.chosen, routing.sigmoid, routing.normalized, routing.scale),
        *(groups, next_power_of_2(groups), size, next_power_of_2(size)),
        *(routing.chosen_groups, routing.group_top),
    )
    inputs = logits.contiguous(), routing.bias, routing.expert_scales
    route[(rows,)](*inputs, *choices, rows, constant(constants), num_warps=1)
    return choices


def product(
    x: Tensor,
    matrix: Matrix,
    rounding: torch.dtype | None,
    residual: Tensor | None = None,
    choices: ExpertAssignments | None = None,
    gathers: bool = False,
) -> Tensor:
    """`rounding` is the type of codes that `x` becomes first.

    Without choices, `x` has a row for each head of each row. So has the result, with room for the
    columns that the weight does not take.

    With them, the result has a row for each choice. Or, if it `gathers`, `x` has, and the result
    is each row's weighted sum.
    """
    x, residual = x.contiguous(), None if residual is None else residual.contiguous()
    rows = choices.members.shape[1] if choices else len(x) // matrix.count
    numbers = len(choices.shares) if choices else len(x)
    shape = _tiling(x, matrix, rounding, numbers)
    result = x.new_empty(rows if gathers else numbers, shape.target_width)
    if not rows:
        return result
    order = matrix.order
    if order is not None and matrix.count == 1:  # once, and not in every program
        x, order = x.index_select(1, order[0]), None
        shape = shape._replace(x_width=matrix.inputs)
    inputs, scales = _rounded(x, rounding, shape)
    group_bytes = matrix.group_bytes if isinstance(matrix, CodedMatrix) else None
    weights = matrix.data, matrix.scales, group_bytes, order, matrix.bias
    operands = Operands(inputs, scales, *weights, *choices or ())
    operands = operands if gathers else operands._replace(shares=None)
    if not (rounding or choices) and is_matvec(x, matrix):
        _launch_matvec(operands, residual, result, shape._replace(unit=_codes_in_a_load(matrix)))
        return result

    tiles = cdiv(rows, shape.rows) * matrix.count
    if choices:  # at worst, each expert that is used has a tile with one row
        tiles = min(tiles, (numbers + min(numbers, matrix.count) * (shape.rows - 1)) // shape.rows)
    across, parts = cdiv(matrix.outputs, shape.columns), 1
    if shape.target_width == matrix.outputs:
        enough = ENOUGH_SMALL_PROGRAMS if shape.rows == FEW_ROWS else ENOUGH_PROGRAMS
        parts = clamp(enough // (tiles * across), 1, matrix.inputs // LEAST_DEPTH)
    launch, warps = multiply[tiles, across, parts], 8 if shape.rows > 64 else 4
    if parts == 1 and not gathers:
        launch(operands, residual, result, rows, constant(shape), num_warps=warps)
        return result
    sums = x.new_empty(numbers, parts, matrix.outputs, dtype=torch.float32 if parts > 1 else None)
    launch(operands, None, sums, rows, constant(shape), num_warps=warps)
    add_parts[len(result), cdiv(matrix.outputs, BLOCK)](
        sums, numbers // len(result) * parts, residual, result, matrix.outputs, BLOCK
    )
    return result


def is_matvec(x: Tensor, matrix: Matrix) -> bool:
    """Whether `multiply_row` is the kernel for a product whose inputs are not rounded."""
    if x.shape != (1, matrix.inputs) or matrix.count > 1 or matrix.inputs > LONGEST_LINE:
        return False
    if (form := matrix.format) is None:
        return True
    has_whole_loads = (form.group or matrix.inputs) % _codes_in_a_load(matrix) == 0
    return has_whole_loads and not (form.is_float or form.levels)


def _codes_in_a_load(matrix: Matrix) -> int:
    return 16 * matrix.inputs // matrix.data[0].nbytes


def _launch_matvec(
    operands: Operands, residual: Tensor | None, result: Tensor, shape: Tiling
) -> None:
    step = next_power_of_2(shape.inputs)
    loads = step // shape.unit  # of a line
    warps = clamp(loads // 32, 1, MOST_WARPS)
    columns = clamp(LOADS_A_THREAD * 32 * warps // loads, 1, 16)
    shape = shape._replace(rows=1, columns=columns, step=step)
    grid = (cdiv(shape.outputs, columns),)
    multiply_row[grid](operands, residual, result, constant(shape), num_warps=warps)


def _tiling(x: Tensor, matrix: Matrix, rounding: torch.dtype | None, numbers: int) -> Tiling:
    form, is_few = matrix.format or FLOATS, numbers <= FEW_ROWS * matrix.count
    if rounding == torch.int8:
        rows, columns, step = (FEW_ROWS, 64, 64) if is_few else (64, 64, 32)
    elif x.dtype == torch.float32:  # which uses no tensor cores, and so many more registers
        rows, columns, step = FEW_ROWS if is_few else 32, 64, 32
    elif is_few:
        rows, columns, step = FEW_ROWS, 64, 128
    else:
        rows, columns, step = 64 if numbers <= 64 * matrix.count else 128, 128, 64
    x_group = INPUT_GROUP if rounding == torch.int8 else next_power_of_2(matrix.inputs)
    unit, words = gcd(form.group, step), struct.unpack("<4i", _codebook(form))
    return Tiling(
        outputs=matrix.outputs,
        inputs=matrix.inputs,
        stack=matrix.count,
        stack_block=next_power_of_2(matrix.count),
        group=form.group or matrix.inputs,
        has_offsets=form.has_offsets,
        zero_points=form.zero_points,
        has_steps=bool(form.steps),
        has_fp8_steps=form.steps == "e4m3",
        bias=form.bias,
        is_fp8=form.is_float,
        has_levels=bool(form.levels),
        levels_0=words[0],
        levels_4=words[1],
        levels_8=words[2],
        levels_12=words[3],
        x_group=x_group,
        x_width=x.shape[1],
        target_width=matrix.outputs + x.shape[1] - matrix.inputs,
        readers=numbers // max(1, len(x)),
        rows=rows,
        columns=columns,
        step=step,
        unit=min(unit, x_group) if rounding == torch.int8 else unit,
    )


def _codebook(form: Format) -> bytes:
    return struct.pack("16b", *form.levels) if form.levels else bytes(16)


def _rounded(x: Tensor, dtype: torch.dtype | None, shape: Tiling) -> tuple[Tensor, Tensor | None]:
    if dtype is None:
        return x, None
    groups, at_once = cdiv(shape.inputs, shape.x_group), cdiv(BLOCK, shape.x_group)
    codes = torch.empty_like(x, dtype=dtype)
    scales = x.new_empty(len(x), groups, dtype=torch.float32)
    round_inputs[len(x), cdiv(groups, at_once)](
        *(x, codes, scales, shape.x_width, shape.inputs, shape.x_group, at_once),
        num_warps=clamp(shape.x_group // 512, 4, 16),
    )
    return codes, scales
