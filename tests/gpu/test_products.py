"""Products and experts against the reference, at sizes that leave ragged tiles."""

from dataclasses import replace

import pytest
import torch

from nereid.model.gguf.blocks import IQ4_LEVELS
from nereid.ops.interface import ClampedSwiglu, Experts, Routing
from nereid.ops.quantized import DOUBLED_FP4, Format, Quantized
from nereid.ops.reference import ReferenceOps
from nereid.ops.routing import route
from support.quantized import random_codes
from support.tolerances import REFERENCE, check, exact, placed, values

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold NaN

INT8, INT4 = Format(8, 0, scale_type="float32"), Format(4, 32)
FP8 = Format(8, 0, scale_type="float32", is_float=True)
FORMATS = [
    INT8,
    INT4,
    FP8,
    Format(8, 32),
    Format(5, 0, has_offsets=True),
    Format(6, 16, scale_type="float32"),
    Format(2, 16, has_offsets=True, scale_type="float32"),
]


def weight(outputs, inputs, form):
    """With every code, and of a size that keeps products near 1."""
    if form is None:
        return exact(values(outputs, inputs) / inputs**0.5)
    if form.reordered:
        block = random_codes(form, outputs, inputs)
        return replace(block, scales=block.scales / 8, offsets=block.offsets / 8)
    top = 2 ** (form.bits - 1)
    codes = torch.randint(-top, top, (outputs, inputs), dtype=torch.int8)
    if form.is_float:
        codes = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn)
    scales, offsets = values(2, outputs, inputs // (form.group or inputs)) / inputs**0.5
    return Quantized(form, codes, scales / top, offsets / 2 if form.has_offsets else None)


def both(ops, int8_activations=False):
    reference = ReferenceOps(REFERENCE.device, REFERENCE.dtype)
    reference.int8_activations = ops.int8_activations = int8_activations
    return ops, reference


def stacks(pair, count, outputs, inputs, form, biased=False):
    bias = values(count * outputs)
    matrices = [
        each.blank(outputs, inputs, form, count, each.constant(bias) if biased else None)
        for each in pair
    ]
    for index in range(count):
        block = weight(outputs, inputs, form)
        for each, matrix in zip(pair, matrices, strict=True):
            each.fill(matrix, index, 0, block)
    return matrices


def check_linear(pair, form, rows, outputs, inputs, extras=True):
    (ops, reference), block = pair, weight(outputs, inputs, form)
    x, bias, residual = values(rows, inputs), values(outputs), values(rows, outputs)
    x[1:2], x[2:3, 0] = 0, torch.nan
    kept = ops.constant(residual) if extras else None
    bias, residual = (bias, residual) if extras else (None, None)
    actual = ops.linear(ops.constant(x), ops.matrix(block, bias), kept)
    check(ops, actual, reference.linear(x, reference.matrix(block, bias), residual))
    if extras:
        check(ops, kept, residual)


@pytest.mark.parametrize("int8_activations", [False, True])
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_every_format(ops, form, int8_activations):
    inputs = {0: 75, 16: 80, 32: 160}[form.group]
    check_linear(both(ops, int8_activations), form, 3, 67, inputs)


ACT_ORDER = Format(4, 96, True, zero_points=True, reordered=True)
PUBLISHED = [
    (ACT_ORDER, 192),
    (Format(8, 256, True, zero_points=True), 512),
    (Format(4, 32, levels=IQ4_LEVELS, steps="int8"), 288),
    (Format(4, 16, scale_type="float32", levels=DOUBLED_FP4, steps="e4m3"), 272),
    (Format(3, 32, True, steps="int8"), 288),
    (Format(8, 128, scale_type="bfloat16", is_float=True), 256),
]


@pytest.mark.parametrize(("form", "inputs"), PUBLISHED, ids=str)
def test_published_formats_multiply_by_their_dequantized_values(ops, form, inputs):
    block, x = random_codes(form, 19, inputs), exact(values(3, inputs) / inputs**0.5)
    floats, (_, reference) = block.dequantize(), both(ops)
    own, matrix = ops.matrix(block), reference.matrix(block)
    assert reference.unpack(matrix).equal(floats if block.order is None else floats[:, block.order])
    torch.testing.assert_close(reference.linear(x, matrix), x @ floats.T)
    check(ops, ops.linear(ops.constant(x), own), x @ floats.T)
    ops.int8_activations = reference.int8_activations = True
    check(ops, ops.linear(ops.constant(x), own), reference.linear(x, matrix))


def test_each_expert_and_head_has_its_own_order_of_inputs(ops):
    pair = both(ops, int8_activations=True)
    check_experts(pair, ACT_ORDER, Routing(2), values(3, 3), 96, 96)
    (own, matrix), x = stacks(pair, 2, 10, 96, ACT_ORDER), values(2, 2 * 100)
    check(ops, ops.per_head(ops.constant(x), own), pair[1].per_head(x, matrix))


@pytest.mark.parametrize("int8_activations", [False, True])
@pytest.mark.parametrize(("rows", "inputs"), [(1, 1056), (40, 64), (131, 96), (0, 32)])
def test_any_number_of_rows(ops, rows, inputs, int8_activations):
    """One row's depth is split."""
    check_linear(both(ops, int8_activations), INT4, rows, 9, inputs, extras=rows != 40)


@pytest.mark.parametrize(
    ("form", "inputs"), [(None, 88), *((form, 160) for form in FORMATS), *PUBLISHED], ids=str
)
def test_one_row_takes_whole_lines(ops, form, inputs):
    (_, reference), x, residual = both(ops), values(1, inputs), values(1, 35)
    block, bias = weight(35, inputs, None), values(35)
    if form:
        block, x = random_codes(form, 35, inputs), exact(x / inputs**0.5)
    ops.multiplies_fp8 = False
    actual = ops.linear(ops.constant(x), ops.matrix(block, bias), ops.constant(residual))
    check(ops, actual, reference.linear(x, reference.matrix(block, bias), residual))


@pytest.mark.parametrize("bias", [None, torch.arange(5.0)], ids=["unbiased", "biased"])
def test_a_product_of_floats_adds_its_residual_and_leaves_it_unchanged(ops, bias):
    block, x, residual = values(5, 8), values(3, 8), values(3, 5)
    kept = ops.constant(residual)
    actual = ops.linear(ops.constant(x), ops.matrix(block, bias), kept)
    check(ops, actual, REFERENCE.linear(x, REFERENCE.matrix(block, bias), residual))
    check(ops, kept, residual)


def test_fp8_products_round_their_inputs(fp8_ops):
    block, x, bias = weight(16, 176, FP8), values(3, 176), values(16)
    scales = x.abs().amax(1, keepdim=True) / 448
    rounded = (x / scales).to(torch.float8_e4m3fn).float() * scales
    actual = fp8_ops.linear(fp8_ops.constant(x), fp8_ops.matrix(block, bias))
    # Tensor cores keep fewer bits of a sum of fp8 products than float32 has.
    check(fp8_ops, actual, rounded @ block.dequantize().T + bias, least=2e-3)


@pytest.mark.parametrize(
    ("form", "rows", "kept"), [(None, 2, 6), (None, 18, 0), (None, 0, 6), (INT4, 2, 6)], ids=str
)
def test_a_weight_for_each_head(ops, form, rows, kept):
    pair = both(ops, int8_activations=True)
    (own, matrix), x = stacks(pair, 3, 10, 32, form), values(rows, 3 * (32 + kept))
    check(ops, ops.per_head(ops.constant(x), own), pair[1].per_head(x, matrix))


V3 = Routing(3, True, torch.arange(15.0).sin().round() / 4 - 1, 5, 2, group_top=2, scale=2.5)


@pytest.mark.parametrize(
    "routing", [Routing(2), Routing(4, groups=3, chosen_groups=1, normalized=False), V3]
)
def test_routing_with_ties_and_padding(ops, routing):
    from nereid.ops.cuda.products import choose

    logits = values(7, 15)
    logits[0], logits[1] = 0, logits[1].round()
    logits[4], logits[5, 3], logits[6, ::2] = torch.nan, torch.inf, torch.nan
    counts, members, shares = choose(ops.constant(logits), placed(ops, routing))
    ids = torch.full((7 * routing.chosen,), -1)
    for expert, count in enumerate(counts.tolist()):
        ids[members[expert, :count].cpu()] = expert
    assert all(len(set(row) - {-1}) == routing.chosen for row in ids.view(7, -1).tolist())
    actual = ids.view(7, -1)[:4], shares.cpu().view(7, -1)[:4]
    torch.testing.assert_close(actual, route(logits[:4], routing))


def check_experts(pair, form, routing, logits, hidden, inner, activation="silu", biased=False):
    """The last row is padding. Experts that no row chooses hold NaN. `relu2` is not gated."""
    (ops, reference), (rows, count) = pair, logits.shape
    firsts = stacks(
        pair, count, inner if activation == "relu2" else 2 * inner, hidden, form, biased
    )
    seconds = stacks(pair, count, hidden, inner, form, biased)
    for unused in set(range(count)) - set(route(logits, routing)[0].flatten().tolist()):
        (firsts[0].scales if form else firsts[0].data).view(count, -1)[unused] = torch.nan
    x, residual = exact(values(rows, hidden) / 2), values(rows, hidden)
    expected = reference.experts(
        x, logits, Experts(routing, firsts[1], activation, seconds[1]), residual
    )
    x[-1:] = logits[-1:] = torch.nan
    own = Experts(placed(ops, routing), firsts[0], activation, seconds[0])
    actual = ops.experts(ops.constant(x), ops.constant(logits), own, ops.constant(residual))
    # The second product's inputs are not exact, so some get the neighbouring code.
    check(ops, actual[:-1], expected[:-1], least=1e-2 * ops.int8_activations)


@pytest.mark.parametrize(
    ("form", "int8_activations", "rows", "inner"),
    [(None, False, 19, 20), (INT4, False, 3, 160), (INT8, True, 3, 20), (None, False, 0, 20)],
    ids=str,
)
def test_experts(ops, form, int8_activations, rows, inner, monkeypatch):
    if form == INT4:  # with the depth split too
        monkeypatch.setattr("nereid.ops.cuda.products.LEAST_DEPTH", 72)
    logits = values(rows, 5)
    logits[:, 1], logits[:, 3] = -9, 4  # one has no rows, and one more than a tile holds
    check_experts(both(ops, int8_activations), form, Routing(2), logits, 32, inner)


@pytest.mark.parametrize(
    ("activation", "is_split"), [(ClampedSwiglu(1.702, 1), True), ("relu2", False)], ids=str
)
def test_experts_with_biases_and_scales(ops, activation, is_split, monkeypatch):
    if is_split:  # and yet each bias is added once
        monkeypatch.setattr("nereid.ops.cuda.products.LEAST_DEPTH", 16)
    routing = Routing(2, expert_scales=torch.tensor([0.5, 1.5, -1]))
    check_experts(both(ops), None, routing, values(3, 3), 32, 40, activation, biased=True)


@pytest.mark.parametrize("rows", [2, 60, 300])
@pytest.mark.parametrize("int8_activations", [False, True])
@pytest.mark.parametrize("form", [None, INT8, INT4, FORMATS[-1]], ids=str)
def test_large_products(ops, form, int8_activations, rows):
    if ops.device.type == "cpu":
        pytest.skip("too slow to interpret")
    pair = both(ops, int8_activations)
    check_linear(pair, form, rows, 4096, 4096)
    check_experts(pair, form, V3, values(rows, 15), 1024, 1024)
