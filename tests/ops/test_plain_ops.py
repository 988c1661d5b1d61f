"""The reference and static ops' experts, 8-bit cache and rounded products."""

import pytest
import torch
import torch.nn.functional as F

from nereid.engine.runners.batches import make_batch
from nereid.engine.sequence import Segment
from nereid.ops import static
from nereid.ops.interface import Attention, Experts, Routing
from nereid.ops.quantize import format_for, quantize
from nereid.ops.reference import ReferenceOps
from nereid.ops.static import StaticOps

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def make_experts(ops, first, second, precision=None):
    def stacked(weights):
        format = precision and format_for(precision, weights.shape[2])
        matrix = ops.blank(*weights.shape[1:], format, len(weights), None)
        for index, weight in enumerate(weights):
            ops.fill(matrix, index, 0, quantize(weight, format) if format else weight)
        return matrix

    return Experts(Routing(2), stacked(first), "silu", stacked(second))


@pytest.mark.parametrize("precision", [None, "int4", "fp8"])
@pytest.mark.parametrize("rows", [0, 1, 4, 37])
def test_static_experts_are_the_reference_ops_however_rows_crowd(rows, precision, monkeypatch):
    monkeypatch.setattr(static, "GATHERED_WEIGHTS", 3 * 64 * 32)
    ops, x = StaticOps(CPU, torch.float32), torch.randn(rows, 32)
    experts = make_experts(ops, torch.randn(6, 64, 32) / 5, torch.randn(6, 32, 32) / 5, precision)
    for crowding in (0, 1, 100, -100):
        logits = torch.randn(rows, 6) + crowding * torch.arange(6)
        expected = ReferenceOps.experts(ops, x, logits, experts, x)
        torch.testing.assert_close(ops.experts(x, logits, experts, x), expected)


def test_neither_another_rows_nan_nor_an_unchosen_experts_overflow_reaches_a_row():
    ops, x, logits = StaticOps(CPU, torch.float32), torch.randn(9, 32), torch.randn(9, 4)
    first, second = torch.randn(4, 64, 32), torch.randn(4, 32, 32)
    logits[:, 3] = -50
    expected = ops.experts(x, logits, make_experts(ops, first, second))
    first[3], x[0], logits[0] = torch.inf, torch.nan, torch.nan
    actual = ops.experts(x, logits, make_experts(ops, first, second))
    torch.testing.assert_close(actual[1:], expected[1:])


@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
@pytest.mark.parametrize("latent", [None, 24])
def test_an_int8_cache_takes_a_byte_a_value_and_attends_nearly_alike(latent, size):
    attention = Attention(4, 1, 32, 0.2 / size**2, None, None, None, None, latent=latent)
    qkv = torch.randn(20, (4 if latent else 6) * 32) * size
    latents = torch.randn(20, 32) * size if latent else None
    ops, results = ReferenceOps(CPU, torch.float32), []
    for ops.int8_kv in (False, True):
        cache, batch = (
            ops.kv_cache(1, 2, attention),
            make_batch([Segment([1, 0], 0, [0] * 20, 1)], CPU),
        )
        results.append(ops.attend(qkv, attention, cache[0], batch, latents))
    assert cache.nbytes == 32 * (1 if latent else 2) * 33
    assert 0 < (results[0] - results[1]).norm() / results[0].norm() < 0.015


def test_int8_activations_are_rounded_in_groups_for_integer_weights_only():
    ops, x = ReferenceOps(CPU, torch.float32), torch.tensor([[127, 0.6, *[0] * 30, 0.127, 0.0004]])
    ops.int8_activations = True
    rounded = ops.linear(x, ops.matrix(quantize(torch.eye(34), format_for("int8", 34))))
    torch.testing.assert_close(rounded, torch.tensor([[127, 1, *[0] * 30, 0.127, 0]]))
    assert ops.linear(x, ops.matrix(torch.eye(34))).equal(x)


def test_fp8_products_round_each_row_by_itself():
    ops, bias = ReferenceOps(CPU, torch.float32), torch.randn(48)
    weight = quantize(torch.randn(48, 64) * torch.rand(48, 1), format_for("fp8", 64))
    x = torch.randn(3, 64) * torch.tensor([[1], [1e3], [1e6]])
    expected, matrix = F.linear(x, weight.dequantize(), bias), ops.matrix(weight, bias)
    assert ops.linear(x, matrix).equal(expected)
    ops.multiplies_fp8 = True
    errors = (ops.linear(x, matrix) - expected).norm(dim=1) / expected.norm(dim=1)
    assert 0 < errors.min() <= errors.max() < 0.05
