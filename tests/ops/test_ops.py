"""Each tuned op against the reference, at sizes that leave ragged tiles."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import gguf
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from nereid.engine.runners.batches import make_batch, slot_of
from nereid.engine.sequence import Segment
from nereid.model.gguf.blocks import QUANTIZED
from nereid.ops.cpu import CpuOps
from nereid.ops.interface import Attention, Experts, Matrix, Norm, Routing
from nereid.ops.quantized import DOUBLED_FP4, Format, as_floats, pick_rows
from nereid.ops.reference import ReferenceOps
from support.kernels import IN_BFLOAT16, IN_SHORTS, INSTRUCTION_SETS, WITHOUT_FULL_BYTES
from support.quantized import random_codes

pytestmark = pytest.mark.kernels(INSTRUCTION_SETS)

CPU = torch.device("cpu")
REFERENCE = ReferenceOps(CPU, torch.float32)


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def ops(request, kernels):
    torch.manual_seed(0)
    return CpuOps(request.param, kernels, threads=3)


def values(*shape):
    """Exact in bfloat16, so that rounding the inputs is not mistaken for an error."""
    return torch.randn(shape).bfloat16().float()


def has_shorts(ops):
    return ops.dtype == torch.bfloat16 and ops.description.split()[0] in IN_SHORTS


def check_product(ops, actual, expected, x, weight, in_shorts=False):
    """256 inputs, each off by half a step, are off by 8 steps of a length of 2^15."""
    slack = (
        (in_shorts or has_shorts(ops)) * 2**-12 * x.norm(dim=1, keepdim=True) * weight.norm(dim=1)
    )
    assert ((actual - expected).abs() <= 3e-5 + 1e-5 * expected.abs() + slack).all()


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (16, 32), (75, 37), (200, 130), (9, 515)])
def test_linear(ops, outputs, inputs):
    weight, bias = values(outputs, inputs), values(outputs)
    for rows in [*range(1, 18), 33, 73, 150, 290]:
        x, residual = values(rows, inputs), values(rows, outputs)
        for extras in [(None, None), (bias, residual)]:
            actual = ops.linear(x, ops.matrix(weight, extras[0]), extras[1])
            expected = REFERENCE.linear(x, REFERENCE.matrix(weight, extras[0]), extras[1])
            check_product(ops, actual, expected, x, weight)


@pytest.mark.parametrize("size", [2**-40, 1, 2**40])
def test_no_sum_overflows_when_the_inputs_are_the_weights(ops, size):
    """Each row is one to four times as long as the first, so some just fit their scale."""
    shapes = torch.cat([torch.ones(1, 600), values(1, 600), torch.eye(2, 600)])
    weight = (shapes * torch.linspace(1, 4, 97)[:, None, None]).flatten(0, 1).bfloat16().float()
    for x in (shapes, -shapes):
        actual = ops.linear(x, ops.matrix(weight * size)) / size
        check_product(ops, actual, x @ weight.T, x, weight)


@pytest.mark.parametrize("outlier", [1, 30, 3000])
def test_an_outlier_that_counts_leaves_a_product_finer_than_bfloat16(ops, kernels, outlier):
    weight, x = values(64, 1000), torch.randn(8, 1000)
    x[:, 5] *= outlier
    weight[:, 700] *= 32
    errors = [ops.linear(x, ops.matrix(weight)), x.bfloat16().float() @ weight.T]
    ours, theirs = ((each - x.double() @ weight.double().T).norm() for each in errors)
    assert ours < (1.01 if kernels in IN_BFLOAT16 else 0.2) * theirs


def test_only_integer_weights_get_int8_activations(ops):
    matrix, x = ops.matrix(values(16, 64)), values(3, 64)
    usual, ops.int8_activations = ops.linear(x, matrix), True
    assert torch.equal(ops.linear(x, matrix), usual)


def test_a_row_of_a_product_has_the_same_bits_in_any_batch_and_thread_count(ops, kernels):
    weight, x = torch.randn(100, 90), torch.randn(150, 90)
    whole = ops.linear(x, ops.matrix(weight))
    alone = CpuOps(ops.dtype, kernels, threads=1)
    for rows in [*range(1, 18), 32, 33]:
        assert torch.equal(alone.linear(x[-rows:], alone.matrix(weight)), whole[-rows:])


def stack(ops, weights):
    format = getattr(weights[0], "format", None)
    matrix = ops.blank(*as_floats(weights[0]).shape, format, len(weights), None)
    matrix.data.view(torch.uint8).fill_(255)  # NaN, wherever `fill` leaves something out
    for index, weight in enumerate(weights):
        for first in range(0, len(weight), 32):
            ops.fill(matrix, index, first, pick_rows(weight, slice(first, first + 32)))
    return matrix


def in_bytes(x, run):
    groups = F.pad(x, (0, -x.shape[1] % run)).view(len(x), -1, run)
    scales = groups.abs().amax(2, keepdim=True) / 127
    return ((groups / scales).nan_to_num().round() * scales).flatten(1)[:, : x.shape[1]]


FORMATS = [
    (Format(8, 0, scale_type="float32"), 101),
    (Format(8, 0, scale_type="float32"), 300),
    (Format(8, 0), 1090),
    (Format(8, 0, True), 70),
    (Format(8, 32), 96),
    (Format(8, 16, True), 48),
    (Format(7, 0, True), 3),
    (Format(6, 16, scale_type="float32"), 80),
    (Format(5, 32, True), 64),
    (Format(4, 32), 160),
    (Format(4, 32, True, "float32"), 64),
    (Format(4, 16), 48),
    (Format(4, 0), 70),
    (Format(3, 16), 32),
    (Format(2, 16, True, "float32"), 112),
    *((format, 1280) for format, _ in QUANTIZED.values()),
    (Format(4, 128, True, zero_points=True), 640),
    (Format(4, 96, True, "bfloat16", zero_points=True, reordered=True), 672),
    (Format(8, 64, True, zero_points=True), 128),
    (Format(6, 32), 64),
    (Format(4, 16, scale_type="float32", levels=DOUBLED_FP4, steps="e4m3"), 304),
    (Format(8, 0, scale_type="float32", is_float=True), 70),
    (Format(8, 128, scale_type="float32", is_float=True), 384),
]


@pytest.mark.parametrize("int8_activations", [False, True])
@pytest.mark.parametrize(("format", "inputs"), FORMATS, ids=str)
def test_quantized_matrices(ops, kernels, format, inputs, int8_activations):
    weight, x = random_codes(format, 91, inputs), values(80, inputs)
    x[0], x[1], x[2] = 0, -1, 1  # with the first output's codes, the largest sums of bytes
    alone = CpuOps(ops.dtype, kernels, threads=1)
    ops.int8_activations = alone.int8_activations = int8_activations
    matrix, floats = stack(ops, [weight]), weight.dequantize()
    whole = ops.linear(x, matrix)
    # A set with no product of full bytes keeps more digits for those.
    is_wide = format.bits > 6 or max(format.levels, default=0) > 31
    rounds = int8_activations and not (
        format.is_float or (is_wide and kernels in WITHOUT_FULL_BYTES)
    )
    order = slice(None) if weight.order is None else weight.order
    run = 64 if kernels == "amx" and format[:3] == (8, 0, False) else 32
    expected = (in_bytes(x[:, order], run) if rounds else x[:, order]) @ floats[:, order].T
    check_product(ops, whole, expected, x * (not rounds), floats, int8_activations and is_wide)
    for rows in [*range(1, 14), 16, 17, 30]:
        assert torch.equal(alone.linear(x[-rows:], matrix), whole[-rows:])
    assert torch.equal(ops.lookup(matrix, torch.arange(91, dtype=torch.int32)), floats[:, order])
    x[0, -1] = torch.nan
    assert ops.linear(x[:1], matrix).isnan().all()


@pytest.mark.parametrize("bits", range(2, 9))
def test_codes_take_only_their_own_bits(bits):
    matrix = CpuOps(torch.float32, "auto", 1).blank(32, 256, Format(bits, 32), 1, None)
    assert matrix.data.nbytes * 8 == 32 * 256 * (bits + 16 / 32)


@pytest.mark.parametrize("kind", ["Q4_K", "Q5_K", "Q6_K", "Q3_K", "Q4_1", "IQ4_NL", "MXFP4"])
def test_a_gguf_type_takes_little_more_than_in_its_file(kind):
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    matrix = CpuOps(torch.float32, "auto", 1).blank(32, 2048, QUANTIZED[kind][0], 1, None)
    assert matrix.data.nbytes <= 1.06 * 32 * 2048 * size / values


def test_modules_of_different_formats_fill_their_own_columns(ops):
    weights = [
        random_codes(Format(4, 32), 21, 64),
        values(5, 64),
        random_codes(Format(6, 16), 40, 64),
    ]
    parts, x, residual = (
        tuple(ops.matrix(w, values(len(w))) for w in weights),
        values(9, 64),
        values(9, 66),
    )
    whole = ops.linear(x, Matrix(torch.empty(0), None, 66, 64, parts=parts), residual)
    assert torch.equal(whole, torch.cat([ops.linear(x, part) for part in parts], 1) + residual)


@pytest.mark.parametrize(("rows", "extra"), [(1, 0), (7, 5), (80, 16)])
def test_per_head(ops, rows, extra):
    weights, x = values(3, 41, 19), values(rows, 3 * (19 + extra))
    actual, expected = (each.per_head(x, stack(each, weights)) for each in (ops, REFERENCE))
    assert_close(actual, expected, atol=2e-3 if has_shorts(ops) else 1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "routing",
    [
        Routing(2),
        Routing(12, normalized=False),
        Routing(3, groups=4, chosen_groups=2, normalized=False, scale=2.5),
        Routing(4, True, torch.linspace(-1, -0.5, 12), groups=3, chosen_groups=2, group_top=2),
    ],
)
@pytest.mark.parametrize("format", [None, Format(8, 0), Format(5, 0)], ids=str)
def test_experts(ops, routing, format):
    first, second = values(12, 42, 35) / 8, values(12, 35, 21) / 4
    if format:
        first = [random_codes(format, 42, 35) for _ in range(12)]
        second = [random_codes(format, 35, 21) for _ in range(12)]
    x, logits, residual = values(90, 35), values(90, 12), values(90, 35)
    logits[0] = 0  # all tied
    ours, theirs = (
        Experts(routing, stack(each, first), "silu", stack(each, second))
        for each in (ops, REFERENCE)
    )
    actual = ops.experts(x, logits, ours, residual)
    tolerance = 1e-5 if ops.dtype == torch.float32 else 4e-2
    assert_close(actual, REFERENCE.experts(x, logits, theirs, residual), atol=tolerance, rtol=0)
    logits[-1] = torch.nan
    for rows in (1, 2, 9):
        alone = ops.experts(x[-rows - 1 :], logits[-rows - 1 :], ours) + residual[-rows - 1 :]
        assert torch.equal(alone[:-1], actual[-rows - 1 : -1])


def test_lookup_and_select(ops):
    table, residual = values(41, 19), values(4, 19)
    table[table.abs() < table.abs().amax(1, keepdim=True) / 32] = 0  # the rest are exact as shorts
    ids = torch.tensor([40, 0, 17, 17], dtype=torch.int32)
    assert torch.equal(ops.lookup(ops.matrix(table), ids), table[ids])
    assert torch.equal(ops.lookup(ops.matrix(table), ids, residual), table[ids] + residual)
    assert torch.equal(ops.lookup(ops.matrix(table), ids, residual, 3), table[ids] * 3 + residual)
    assert torch.equal(ops.select(table, ids), table[ids])


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [3, 64, 101])
def test_norm(ops, centered, width):
    x = values(20, width) * 5 + 3
    norm = Norm(values(width), values(width) if centered else None, 1e-2, centered)
    assert_close(ops.norm(x, norm), REFERENCE.norm(x, norm), atol=2e-5, rtol=1e-5)
    residual = values(20, width)
    assert torch.equal(ops.norm(x, norm, residual), ops.norm(x, norm) + residual)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "gelu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(ops, activation, gated):
    x = values(20, 74) * 4
    x[0, :6] = torch.tensor([0, 1e4, -1e4, 90, -90, 1e-30])
    assert_close(ops.activate(x, activation, gated), REFERENCE.activate(x, activation, gated))


def stale(cache):
    cache.view(torch.uint8).fill_(255)  # NaN in every kind of float
    return cache


def attention_error(ops):
    return 0.2 if ops.int8_kv else 1e-5 if ops.dtype == torch.float32 else 4e-2


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "rotary", "normed", "more"),
    [
        (9, 3, 64, None, True, False, {}),
        (2, 2, 7, None, False, False, {}),
        (7, 1, 80, 21, True, True, {}),
        (30, 1, 12, 1, True, False, {}),
        (4, 2, 16, 40, True, False, {"softcap": 1.5}),
        (6, 2, 9, None, False, False, {"slopes": torch.logspace(-2, 0, 6)}),
        (5, 1, 77, None, True, True, {"latent": 71}),
        (26, 1, 24, None, True, True, {"latent": 16}),
    ],
)
@pytest.mark.parametrize("int8_kv", [False, True])
def test_attention(ops, heads, kv_heads, head_dim, window, rotary, normed, more, int8_kv):
    ops.int8_kv = int8_kv
    latent = more.get("latent", 0)
    angles = torch.randn(200, (head_dim - latent) // 2)
    norms = [
        Norm(values(latent or head_dim), None, 1e-6, False) if is_used else None
        for is_used in (normed and not latent, normed)
    ]
    table = torch.cat([angles.cos(), angles.sin()], dim=1) if rotary else None
    attention = Attention(heads, kv_heads, head_dim, head_dim**-0.5, window, table, *norms, **more)
    caches = [stale(each.kv_cache(1, 30, attention))[0] for each in (ops, REFERENCE)]
    assert len(caches[0]) == (1 if latent else 2)
    pages = torch.randperm(30).view(3, 10).tolist()
    cached = [0, 0, 0]
    for lengths in [(1, 16, 101), (1, 1, 1), (37, 2, 1), (1, 1, 50)]:
        segments = [Segment(pages[i], cached[i], [0] * n, 0) for i, n in enumerate(lengths)]
        batch = make_batch(segments, CPU)
        sizes = [heads, 1] if latent else [heads + 2 * kv_heads]
        qkv, *latents = (values(sum(lengths), size * head_dim) for size in sizes)
        expected = REFERENCE.attend(qkv.clone(), attention, caches[1], batch, *latents)
        actual = ops.attend(qkv, attention, caches[0], batch, *latents)
        assert_close(actual, expected, atol=attention_error(ops), rtol=0)
        assert (actual - expected).norm() < 0.02 * expected.norm()
        cached = [before + new for before, new in zip(cached, lengths, strict=True)]


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"window": 2},
        {"window": 19, "softcap": 2},
        {"slopes": torch.logspace(-2, 0, 4)},
        {"heads": 7, "kv_heads": 1, "latent": 6},
    ],
)
@pytest.mark.parametrize("int8_kv", [False, True])
def test_a_tree_node_attends_as_its_path_would_and_can_be_moved_there(ops, kernels, kind, int8_kv):
    ops.int8_kv = int8_kv
    angles = torch.randn(99, (10 - kind.get("latent", 0)) // 2)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    attention = replace(Attention(4, 2, 10, 0.3, None, table, None, None), **kind)
    parents = [-1, -1, 0, 1, 1, -1, 4, 2, 3, 3, 5, 6, 0, 11, 7, 8, 9, 10, 12, 13]
    path, trunk = [1, 4, 6, 11, 13, 19], 29
    qkv, following = values(trunk + len(parents), 80), values(1, 80)

    def attend(each, cache, rows, cached=0, parents=()):
        batch = make_batch([Segment([3, 0, 2, 1], cached, [0] * len(rows), 0, list(parents))], CPU)
        qkv, *latents = (part.clone() for part in rows.split(70 if attention.latent else 80, 1))
        return each.attend(qkv, attention, cache[1], batch, *latents)

    results = []
    for each in (ops, REFERENCE):
        tree, chain = (stale(each.kv_cache(2, 4, attention)) for _ in range(2))
        nodes = [trunk + node for node in path]
        expected = attend(each, chain, torch.cat([qkv[:trunk], qkv[nodes], following]))[trunk:]
        # In two steps, so that the second finds part of its tree in the cache.
        first = attend(each, tree, qkv[: trunk + 5], 0, parents[:5])
        results.append(torch.cat([first, attend(each, tree, qkv[trunk + 5 :], trunk + 5, parents)]))
        moves = [(slot, trunk + depth) for depth, slot in enumerate(nodes)]
        each.move(tree, attention, [tuple(slot_of([3, 0, 2, 1], i) for i in m) for m in moves])
        actual = torch.cat([results[-1][nodes], attend(each, tree, following, trunk + len(path))])
        # Products of bfloat16 pairs depend on which tokens are paired.
        exact = each is ops and (
            int8_kv or ops.dtype == torch.float32 or kernels not in IN_BFLOAT16
        )
        assert_close(actual, expected, atol=0 if exact else 1e-5, rtol=0)
    assert_close(*results, atol=attention_error(ops), rtol=0)


@pytest.mark.parametrize("rounded", [False, True])
def test_a_recording_gives_the_same_bits_as_direct_calls_and_as_chunks(ops, rounded):
    ops.int8_kv = ops.int8_activations = rounded

    def matrix(outputs, inputs, count=1):
        format = Format(4 + count % 2, 16, has_offsets=True)
        return stack(ops, [random_codes(format, outputs, inputs) for _ in range(count)])

    table, query, latent, up = matrix(9, 32), matrix(40, 32), matrix(20, 32), matrix(16, 16, 2)
    router, norm = matrix(4, 32), Norm(values(32), None, 1e-6, False)
    experts = Experts(Routing(2), matrix(32, 32, 4), "silu", matrix(32, 16, 4))
    attention = Attention(2, 1, 20, 0.2, None, None, None, None, latent=16)

    def forward(batch, cache):
        x = ops.lookup(table, batch.tokens, scale=2)
        for layer in range(2):
            queries, latents = ops.per_head(ops.linear(x, query), up), ops.linear(x, latent)
            attended = ops.attend(queries, attention, cache[layer], batch.for_table(layer), latents)
            x = ops.norm(attended, norm, x)
            x = ops.experts(x, ops.linear(x, router), experts, x)
        return [ops.select(x, batch.output_rows)]

    def batch(first, end):
        ids, pages = [token % 9 for token in range(first, end)], list(range(6))
        return make_batch([Segment(pages, first, ids, len(ids), more_pages=[pages[::-1]])], CPU)

    direct, recorded = (stale(ops.kv_cache(2, 6, attention)) for _ in range(2))
    (whole,) = forward(batch(0, 96), direct)
    replay = ops.capture(partial(forward, cache=recorded))
    for first, end in pairwise([0, 5, 6, 7, 87, 88, 96]):
        assert torch.equal(replay(batch(first, end))[0], whole[first:end])
    assert torch.equal(recorded.view(torch.uint8), direct.view(torch.uint8))
