"""Compiles what the ops launch for real GPUs, which needs none: only the launch is left out."""

from types import SimpleNamespace

import pytest
import torch

from nereid.engine.runners.batches import make_batch
from nereid.engine.scheduler import Segment
from nereid.ops.interface import Attention, Norm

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
    qkv = ops.constant(torch.empty(sum(lengths), width, device=META))
    ops.attend(qkv, attention, ops.kv_cache(2, 99, attention)[1], batch)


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


# Compiling is slow. Here long spans have the same tiles as short ones, so one case of them will do.
@pytest.mark.parametrize(
    ("compiled", "dtype", "head_dim", "rows"),
    [(80, torch.float32, 200, 2), (80, torch.float16, 256, 2), (90, torch.float16, 256, 20)],
    indirect=["compiled"],
    ids=str,
)
def test_the_widest_heads_with_every_feature(compiled, dtype, head_dim, rows):
    ops = make_ops(dtype)
    table = ops.constant(torch.empty(99, head_dim))
    norm = Norm(table[0], table[1], 1e-5, centered=True)
    slopes = torch.empty(14, device=META)
    attend(ops, Attention(14, 2, head_dim, 0.1, 50, table, norm, norm, 30.0, slopes), [1, rows])
    ops.norm(table, norm, residual=table)
    ops.activate(table, "gelu" if dtype == torch.float32 else "gelu_tanh", gated=False)
    assert {kernel.name for kernel in compiled.values()} >= KERNELS - {"attend_long"}
    assert not any("tf32" in kernel.asm["ptx"] for kernel in compiled.values())
