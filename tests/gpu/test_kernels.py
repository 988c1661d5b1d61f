"""Each kernel against the reference in float32 on the CPU, at sizes that leave ragged tiles."""

import random
from dataclasses import replace

import pytest
import torch

from nereid.engine.runners.batches import make_batch, pages_read
from nereid.engine.sequence import Segment
from nereid.ops.interface import PAGE_SIZE, Attention, ClampedSwiglu, Norm
from nereid.ops.reference import ReferenceOps
from nereid.ops.rounding import to_bytes
from support.tolerances import REFERENCE, check, exact, values


def placed_norm(ops, norm):
    bias = None if norm.bias is None else ops.constant(norm.bias)
    return replace(norm, gain=ops.constant(norm.gain), bias=bias)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [3, 101, 4096])
def test_norm(ops, centered, width):
    x = exact(values(3, width + 2) * 200 + 300)  # the squares overflow float16
    x[1] /= 4096  # eps matters
    norm = Norm(values(width), values(width) if centered else None, 1e-2, centered)
    actual = ops.norm(ops.constant(x)[:, 2:], placed_norm(ops, norm))
    check(ops, actual, REFERENCE.norm(x[:, 2:], norm))
    x, residual = x[:, 2:], values(3, width)
    actual = ops.norm(ops.constant(x), placed_norm(ops, norm), ops.constant(residual))
    check(ops, actual, REFERENCE.norm(x, norm, residual))


def test_each_group_is_normed_alone(ops):
    x, residual = values(2, 3 * 20) * 2 ** (torch.arange(60) // 20), values(2, 60)
    norm = Norm(values(60), None, 1e-2, centered=False, groups=3)
    actual = ops.norm(ops.constant(x), placed_norm(ops, norm), ops.constant(residual))
    check(ops, actual, REFERENCE.norm(x, norm, residual))


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize(
    "activation",
    ["silu", "gelu_tanh", "gelu", "relu2", "sigmoid", "identity", ClampedSwiglu(1.702, 7)],
    ids=str,
)
@pytest.mark.parametrize("gated", [False, True])
def test_activation(ops, activation, gated):
    x = values(3, 2074) * 4
    huge = 128 if activation == "relu2" else 1024  # whose square must fit float16
    x[0, :6] = torch.tensor([0, -1024, 90, -90, torch.nan, huge])
    x[0, 1037:1043], x[1, -1] = 1, torch.nan
    actual = ops.activate(ops.constant(x), activation, gated)
    check(ops, actual, REFERENCE.activate(x, activation, gated))


@pytest.mark.parametrize(("activation", "count"), [("silu", 1037), ("sigmoid", 1)])
def test_a_gate_for_each_column_or_for_the_row(ops, activation, count):
    both = values(3, 1037 + count)
    actual = ops.gate(*ops.constant(both).split(1037, 1), activation)
    check(ops, actual, REFERENCE.gate(*both.split(1037, 1), activation))


def test_a_step_may_want_no_rows(ops):
    x = ops.constant(values(0, 8))
    assert ops.norm(x, placed_norm(ops, Norm(values(8), None, 1e-5, False))).shape == (0, 8)
    assert ops.activate(x, "silu", gated=True).shape == (0, 4)
    assert ops.gate(x, x, "silu").shape == (0, 8)


def make_attention(
    heads, kv_heads, dim, window=None, rotary=True, norm=None, cap=None, alibi=False, latent=None
):
    angles = torch.randn(4200, (dim - (latent or 0)) // 2)
    table = exact(torch.cat([angles.cos(), angles.sin()], dim=1)) if rotary else None
    centered, width = norm == "centered", latent or dim
    norms = [
        norm and Norm(values(width), values(width) if centered else None, eps, centered)
        for eps in (1e-6, 0.5)
    ]
    norms[0] = None if latent else norms[0]
    slopes = torch.rand(heads) / 2 if alibi else None
    return Attention(heads, kv_heads, dim, dim**-0.5, window, table, *norms, cap, slopes, latent)


def padded(batch, spare_page):
    """As in a bucket. The tables' stale tail is far outside the pool."""
    rows, pages = len(batch.tokens), len(batch.pages)

    def extended(field, *row):
        return torch.cat([field, field.new_tensor([row] * 3).view(3, *field.shape[1:])])

    return batch._replace(
        positions=extended(batch.positions, 0),
        slots=extended(batch.slots, spare_page * PAGE_SIZE),
        pages=extended(batch.pages, 1 << 30),
        spans=extended(batch.spans, rows, 0, 0, pages, 0, 0),
        ancestors=extended(batch.ancestors, 0, 0),
        longest=1 if batch.longest == 1 else rows + 3,
    )


def as_reference(ops, cache, attention):
    """Views of a cache that, joined, have the reference's layout."""
    from nereid.ops.cuda.pool import codes_and_bounds

    return codes_and_bounds(cache, attention) if ops.int8_kv else [cache]


def placed_attention(ops, attention):
    changes = {}
    for name, value in vars(attention).items():
        if isinstance(value, Norm):
            changes[name] = placed_norm(ops, value)
        elif torch.is_tensor(value):
            changes[name] = ops.constant(value, exact=name != "rotary")
    return replace(attention, **changes)


def check_step(ops, attention, shapes, pad=False, first_page=0, other_tables=()):
    """`shapes` has each sequence's cached slots, new rows and tree. All other slots hold NaN."""
    segments = [Segment([], cached, [0] * rows, 0, list(tree)) for cached, rows, tree in shapes]
    count = sum(map(pages_read, segments))
    free = random.Random(0).sample(range(1, count + 1), count)
    reference = ReferenceOps(REFERENCE.device, REFERENCE.dtype)
    reference.int8_kv = ops.int8_kv
    expected_cache = reference.kv_cache(1, count + 1, attention)[0]
    sides = len(expected_cache.fill_(127 if ops.int8_kv else torch.nan))
    for segment in segments:
        segment.pages.extend(free.pop() for _ in range(pages_read(segment)))
        slots = (torch.tensor(segment.pages)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).ravel()
        known = segment.cached + len(segment.tokens) * attention.shares_kv
        history = values(sides, known, attention.kv_heads, attention.head_dim)
        history = to_bytes(history) if ops.int8_kv else history
        expected_cache.flatten(1, 2)[:, slots[:known]] = history
    cache = ops.kv_caches([(1, attention), *other_tables], first_page + count + 1)[0][0]
    views = as_reference(ops, cache[:, first_page:], attention)
    for view, part in zip(views, expected_cache.split(attention.head_dim, -1), strict=True):
        view.copy_(part)

    batch = make_batch(segments, ops.device)
    rows = len(batch.tokens)
    batch = padded(batch, spare_page=0) if pad else batch
    batch.pages.add_(first_page)
    batch.slots.add_(first_page * PAGE_SIZE)
    heads = attention.heads + (0 if attention.shares_kv else sides * attention.kv_heads)
    qkv = values(len(batch.slots), heads * attention.head_dim)
    qkv[rows:] = torch.nan
    inputs, latents = ops.constant(qkv), None
    if attention.latent:
        inputs, latents = inputs.tensor_split([-attention.head_dim], 1)
    actual = ops.attend(inputs, placed_attention(ops, attention), cache, batch, latents)
    unpadded = make_batch(segments, REFERENCE.device)
    expected = reference.attend(qkv[:rows], attention, expected_cache, unpadded)
    assert expected.isfinite().all()
    if ops.int8_kv:  # a value that is halfway between two codes may get either
        check(ops, actual[:rows], expected, least=5e-3)
        errors = (torch.cat(views, -1).cpu().int() - expected_cache)[:, 1:].abs()
        assert errors.max() <= 1
        assert errors.sum() <= 2 + qkv.numel() / 1000
    else:
        check(ops, actual[:rows], expected)
        check(ops, views[0], expected_cache)


def tree(nodes):
    """Deep and branching, so that depths are far from slots."""
    generator = random.Random(nodes)
    return [generator.randrange(max(-1, node - 4), node) for node in range(nodes)]


DECODING = [(0, 1, []), (150, 1, []), (15, 1, []), (60, 1, tree(41))]
MIXED = [(130, 1, []), (70, 19, []), (0, 9, []), (62, 8, tree(7))]
TREES = [(3, 66, tree(64)), (100, 12, tree(50)), (66, 3, tree(38))]


@pytest.mark.parametrize(
    ("shapes", "pad", "features"),
    [
        (DECODING, True, {"heads": 4, "kv_heads": 2, "dim": 128}),
        (DECODING[2:], False, {"heads": 71, "kv_heads": 1, "dim": 8, "window": 7, "alibi": True}),
        (MIXED, True, {"heads": 6, "kv_heads": 2, "dim": 20, "norm": "rms", "cap": 2.0}),
        (MIXED, False, {"heads": 9, "kv_heads": 1, "dim": 7, "rotary": False, "window": 21}),
        (TREES, True, {"heads": 2, "kv_heads": 1, "dim": 12, "window": 9, "norm": "centered"}),
        (TREES, False, {"heads": 1, "kv_heads": 1, "dim": 16, "alibi": True, "cap": 3.0}),
        ([(20, 10, []), (33, 2, [])], False, {"heads": 2, "kv_heads": 1, "dim": 256, "window": 1}),
    ],
)
def test_attention(ops, shapes, pad, features):
    check_step(ops, make_attention(**features), shapes, pad)


# Short and long spans. The first one's context is split.
BRIEF = [(70, 1, []), (2, 9, tree(4))]


def test_rotary_turns_the_start_of_a_head_and_values_have_a_norm(ops):
    attention = make_attention(2, 1, 20, norm="rms")
    attention = replace(
        attention,
        rotary=make_attention(2, 1, 6).rotary,
        value_norm=Norm(values(20), None, 0.25, centered=False),
        query_scales=torch.rand(4200) + 0.5,
    )
    check_step(ops, attention, BRIEF)


def test_a_sink_counts_once_however_the_context_is_split(ops):
    sinks = torch.tensor([4, -torch.inf, 0.5, 100])
    check_step(ops, replace(make_attention(4, 2, 8), sinks=sinks), BRIEF)


def test_a_layer_that_shares_kv_stores_nothing(ops):
    attention = replace(make_attention(2, 1, 12, window=5, norm="rms"), shares_kv=True)
    check_step(ops, attention, BRIEF)


@pytest.mark.parametrize("int8", [False, True])
def test_pages_are_as_far_apart_as_the_largest_table_needs(ops, int8):
    ops.int8_kv = int8
    check_step(ops, make_attention(2, 2, 8), BRIEF, other_tables=[(2, make_attention(1, 1, 24))])


def test_heads_of_512(ops):
    check_step(ops, make_attention(2, 1, 512, norm="rms"), [(17, 1, []), (0, 9, [])])


DEEPSEEK = {"kv_heads": 1, "dim": 576, "latent": 512, "norm": "rms"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold NaN
@pytest.mark.parametrize(
    ("shapes", "int8", "features"),
    [
        ([(20, 1, []), (1, 9, [])], False, DEEPSEEK | {"heads": 5}),
        (MIXED[2:], True, {"heads": 40, "kv_heads": 1, "dim": 30, "latent": 24, "norm": "rms"}),
        (MIXED[2:], True, {"heads": 4, "kv_heads": 2, "dim": 20, "window": 30}),
    ],
)
def test_latents_and_the_int8_cache(ops, shapes, int8, features):
    ops.int8_kv = int8
    check_step(ops, make_attention(**features), shapes, pad=int8)


def test_slots_of_an_int8_cache_move_with_their_scales(ops):
    ops.int8_kv, attention = True, make_attention(2, 2, 128)
    cache = ops.kv_cache(2, 3, attention).random_()
    assert cache.nbytes <= 1.07 * 2 * 2 * 3 * PAGE_SIZE * 2 * 128
    expected = torch.cat(as_reference(ops, cache, attention), -1).cpu()
    moves = [(3, 40), (17, 3), (18, 19)]
    ops.move(cache, attention, moves)
    REFERENCE.move(expected, attention, moves)
    assert torch.cat(as_reference(ops, cache, attention), -1).cpu().equal(expected)


@pytest.mark.parametrize("int8", [False, True])
def test_moves_in_a_shared_pool_touch_only_their_pages(ops, int8):
    ops.int8_kv, attention = int8, make_attention(2, 2, 8)
    cache, largest = ops.kv_caches([(2, attention), (3, make_attention(1, 1, 24))], 4)
    other_page = largest.random_(100)[:, :, 2].clone()
    expected = torch.cat(as_reference(ops, cache, attention), -1).cpu()
    moves = [(3, 56), (17, 3)]
    ops.move(cache, attention, moves)
    REFERENCE.move(expected, attention, moves)
    assert torch.cat(as_reference(ops, cache, attention), -1).cpu().equal(expected)
    assert largest[:, :, 2].equal(other_page)


def test_a_long_context_is_merged_from_many_parts(ops):
    check_step(ops, make_attention(2, 1, 16), [(1200, 1, []), (0, 9, [])])


def test_more_spans_than_one_scan_holds(ops, monkeypatch):
    if ops.device.type != "cpu":
        pytest.skip("a full batch covers it")
    from nereid.ops.cuda import attention

    monkeypatch.setattr(attention, "SPANS_AT_ONCE", 2)
    check_step(ops, make_attention(1, 1, 16), [(0, 1, []), (70, 1, []), (1, 9, []), (5, 1, [])])


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    "features", [{"heads": 32, "kv_heads": 8, "dim": 128}, DEEPSEEK | {"heads": 128}]
)
def test_a_full_batch_of_llama_3_8b_or_deepseek_v3(ops, features, int8):
    if ops.device.type == "cpu":
        pytest.skip("too slow to interpret")
    ops.int8_kv, attention = int8, make_attention(**features)
    decoding = [(4100, 1, []), *((cached, 1, []) for cached in range(299))]
    check_step(ops, attention, decoding, pad=True)
    check_step(ops, attention, [*decoding, (500, 700, []), *TREES], pad=True)


def test_pages_beyond_32_bit_offsets(ops):
    if ops.dtype != torch.float16:
        pytest.skip("one dtype will do, as the pool takes 8 GiB")
    first_page = 2**31 // (PAGE_SIZE * 16)
    check_step(ops, make_attention(1, 1, 16), [(20, 1, []), (3, 9, [])], first_page=first_page)
