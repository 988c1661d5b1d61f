"""Compiles what the ops launch for real GPUs, which needs none: only the launch is left out."""

from types import SimpleNamespace

import pytest
import torch

from nereid.engine.runners.batches import make_batch
from nereid.engine.sequence import Segment
from nereid.ops.interface import Attention, Experts, Norm, Routing
from nereid.ops.quantize import format_for
from nereid.ops.quantized import Format

triton = pytest.importorskip("triton")

META = torch.device("meta")
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 have less than sm_80 itself
KERNELS = {
    "normalize",
    "activate",
    "rotate_and_store",
    "attend_long",
    "attend_short",
    "merge_parts",
}


@pytest.fixture(params=SHARED_BYTES, ids="sm_{}".format)
def compiled(request, monkeypatch):
    """The kernels that launches would have run, by their hashes."""
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
        get_current_device=lambda: f"sm_{request.param}",  # only a key to Triton's caches
        get_current_stream=lambda device: 0,
    )
    kernels, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES[request.param], kernel.name
        kernels[kernel.hash] = kernel

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels


def make_ops(dtype):
    from nereid.ops.cuda import CudaOps

    return CudaOps(META, dtype)


def attend(ops, attention, lengths):
    """Without values, so reading one on the host would raise."""
    batch = make_batch([Segment([0] * 64, 5, [0] * rows, 0) for rows in lengths], META)
    width = (attention.heads + 2 * attention.kv_heads) * attention.head_dim
    qkv, latents = empty(ops, sum(lengths), width), None
    if attention.latent:
        qkv, latents = qkv[:, : -2 * attention.head_dim], qkv[:, -attention.head_dim :]
    ops.attend(qkv, attention, ops.kv_cache(2, 99, attention)[1], batch, latents)


def empty(ops, *shape):
    return torch.empty(shape, dtype=ops.dtype, device=META)


def code_of(compiled, name):
    return [kernel.asm["ptx"] for kernel in compiled.values() if kernel.name == name]


def test_llama_3_8b_needs_the_same_few_kernels_for_every_batch(compiled):
    ops = make_ops(torch.bfloat16)
    attention = Attention(32, 8, 128, 0.09, None, ops.constant(torch.empty(99, 128)), None, None)
    for lengths in [[1], [1] * 7, [1] * 256, [2], [16], [1, 300, 5], [9] * 16]:
        attend(ops, attention, lengths)
        x = ops.constant(torch.empty(sum(lengths), 4096, device=META))
        ops.norm(x, Norm(x[0], None, 1e-5, centered=False))
        ops.activate(x.new_empty(len(x), 2 * 14336), "silu", gated=True)
    names = [kernel.name for kernel in compiled.values()]
    # Decoding has its own pair for short spans.
    assert sorted(names) == sorted([*KERNELS, "attend_short", "merge_parts"])
    for kernel in compiled.values():
        if kernel.name.startswith("attend"):
            assert "mma" in kernel.asm["ptx"], "tensor cores are unused"
            assert "cp.async.cg" in kernel.asm["ptx"], "keys are not fetched ahead, 16 bytes a time"


# Compiling is slow, so only where shared memory is scarce, and with long spans only once.
@pytest.mark.parametrize("compiled", [80], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "head_dim", "rows"), [(torch.float32, 200, 2), (torch.float16, 256, 20)], ids=str
)
def test_the_widest_heads_with_every_feature(compiled, dtype, head_dim, rows):
    ops = make_ops(dtype)
    table = ops.constant(torch.empty(99, head_dim))
    norm = Norm(table[0], table[1], 1e-5, centered=True)
    slopes = torch.empty(14, device=META)
    attend(ops, Attention(14, 2, head_dim, 0.1, 50, table, norm, norm, 30.0, slopes), [1, rows])
    ops.norm(table, norm, residual=table)
    ops.activate(table, "gelu" if dtype == torch.float32 else "gelu_tanh", gated=False)
    ops.linear(table, ops.blank(head_dim, head_dim, format_for("fp8", head_dim), 1, None))
    assert {kernel.name for kernel in compiled.values()} >= KERNELS - {"attend_long"}
    assert not any("tf32" in kernel.asm["ptx"] for kernel in compiled.values())


@pytest.mark.parametrize(("compiled", "int8_kv"), [(80, False), (90, True)], indirect=["compiled"])
def test_deepseek_v3(compiled, int8_kv):
    ops = make_ops(torch.bfloat16)
    ops.int8_kv, norm = int8_kv, Norm(empty(ops, 512), None, 1e-6, centered=False)
    attend(ops, Attention(128, 1, 576, 0.1, None, empty(ops, 99, 64), None, norm, latent=512), [1])
    ops.per_head(empty(ops, 1, 128 * 192), ops.blank(512, 128, None, 128, None))
    routing = Routing(8, True, torch.empty(256, device=META), 8, 4, group_top=2, scale=2.5)
    first, second = (ops.blank(*size, None, 256, None) for size in [(4096, 7168), (7168, 2048)])
    x = empty(ops, 1 if int8_kv else 4096, 7168)
    ops.experts(x, empty(ops, len(x), 256), Experts(routing, first, "silu", second), x)
    assert all("mma" in code for code in code_of(compiled, "attend_short"))
    assert all("mma" in code for code in code_of(compiled, "multiply"))


@pytest.mark.parametrize(
    ("compiled", "form", "rounds", "operands"),
    [
        (80, format_for("int4", 4096), False, "bf16.bf16"),
        (80, format_for("int8", 4096), True, "s8.s8"),
        (90, Format(4, 16, has_offsets=True), False, "bf16.bf16"),
        (90, format_for("int4", 4096), True, "s8.s8"),
        (90, format_for("fp8", 4096), True, "e4m3.e4m3"),
    ],
    indirect=["compiled"],
    ids=str,
)
def test_quantized_products_use_one_type_for_every_batch(compiled, form, rounds, operands):
    ops = make_ops(torch.bfloat16)
    ops.int8_activations = ops.multiplies_fp8 = rounds
    for rows in [1, 2, 16, 999, 1024]:
        x = empty(ops, rows, 4096)
        ops.linear(x, ops.blank(4096, 4096, form, 1, None), x)
    assert [operands in code for code in code_of(compiled, "multiply")] == [True, True]
