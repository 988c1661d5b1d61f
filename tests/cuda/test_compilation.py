"""Compiles what the ops launch for real GPUs, which needs none: only the launch is left out."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from nereid.devices.cpu import Cpu
from nereid.engine.runners.batches import make_batch
from nereid.engine.runners.device_sampler import DeviceSampler
from nereid.engine.sequence import Segment
from nereid.ops.interface import (
    Attention,
    ClampedSwiglu,
    Convolution,
    Experts,
    Norm,
    Recurrence,
    Routing,
)
from nereid.ops.quantize import format_for
from nereid.ops.quantized import DOUBLED_FP4, Format
from nereid.settings import Settings

pytestmark = pytest.mark.long

triton = pytest.importorskip("triton")

META = torch.device("meta")
# For a block. sm_86 and sm_89, which run sm_80's code, have less than sm_80 itself.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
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
        if kernel.metadata.launch_pdl:  # it starts while earlier kernels still use its buffers
            early, wait, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
            accesses = set(re.findall(r"\b(ld|st|atom|red|cp)\.[\w.:]*global", early))
            assert wait, kernel.name
            assert accesses == ({"ld"} if kernel.name == "multiply_row" else set()), kernel.name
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
    kv_heads = 0 if attention.shares_kv else attention.kv_heads
    width = (attention.heads + 2 * kv_heads) * attention.head_dim
    qkv, latents = empty(ops, sum(lengths), width), None
    if attention.latent:
        qkv, latents = qkv[:, : -2 * attention.head_dim], qkv[:, -attention.head_dim :]
    ops.attend(qkv, attention, ops.kv_cache(2, 99, attention)[1], batch, latents)


def empty(ops, *shape):
    return torch.empty(shape, dtype=ops.dtype, device=META)


def floats(*shape):
    return torch.empty(shape, device=META)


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


@pytest.mark.parametrize("compiled", [80], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "int8_kv", "rows"),
    [(torch.bfloat16, False, 20), (torch.bfloat16, True, 1), (torch.float32, False, 1)],
    ids=str,
)
def test_heads_of_512_with_sinks_and_shared_kv(compiled, dtype, int8_kv, rows):
    ops = make_ops(dtype)
    ops.int8_kv, norm = int8_kv, Norm(empty(ops, 512), None, 1e-6, centered=False)
    attention = Attention(8, 2, 512, 1.0, None, empty(ops, 99, 128), norm, norm, value_norm=norm)
    attention = replace(attention, sinks=floats(8), query_scales=floats(99))
    attend(ops, attention, [1, rows])
    attend(ops, replace(attention, shares_kv=True), [1, rows])
    assert len(code_of(compiled, "rotate_and_store")) == 2
    assert len(code_of(compiled, "attend_short")) == 1


@pytest.mark.parametrize(
    ("is_mamba2", "heads", "key_heads", "key_dim", "value_dim", "taps"),
    [(False, 32, 16, 128, 128, 4), (True, 128, 8, 128, 80, 4), (True, 48, 1, 256, 64, 3)],
)
def test_a_recurrent_layer_needs_the_same_two_kernels_for_every_batch(
    compiled, is_mamba2, heads, key_heads, key_dim, value_dim, taps
):
    ops, channels = make_ops(torch.bfloat16), 2 * key_heads * key_dim + heads * value_dim
    convolution = Convolution(floats(taps, channels), floats(channels) if is_mamba2 else None, True)
    terms = floats(heads), floats(heads), floats(heads) if is_mamba2 else None
    recurrence = Recurrence(heads, key_heads, key_dim, value_dim, *terms)
    for lengths in [[1], [1] * 16, [300, 5]]:
        batch = make_batch([Segment([0] * 64, 5, [0] * rows, 0) for rows in lengths], META)
        batch = batch._replace(state_slots=torch.empty_like(batch.ancestors))
        x, steps = (
            empty(ops, sum(lengths), width) for width in (channels, heads * (2 - is_mamba2))
        )
        x = ops.convolve(x, convolution, ops.state_cache(9, convolution), batch)
        ops.recur(x, steps, recurrence, ops.state_cache(9, recurrence), batch)
    assert [kernel.name for kernel in compiled.values()] == ["convolve_rows", "recur_rows"]
    for kernel in compiled.values():
        # The interpreter has no threads, so only here can a missing barrier show.
        assert kernel.asm["ttir"].count("barrier") == 2


def test_gates_grouped_norms_and_experts_with_biases(compiled):
    ops = make_ops(torch.bfloat16)
    x = empty(ops, 4, 2880)
    ops.norm(x, Norm(x[0], None, 1e-5, centered=False, groups=8))
    ops.gate(x, x, "identity")
    ops.gate(x, x[:, :1], "sigmoid")
    ops.activate(x, "relu2", gated=False)
    first, second = (
        ops.blank(size, 2880, None, 32, empty(ops, 32 * size)) for size in (5760, 2880)
    )
    experts = Experts(Routing(4, expert_scales=floats(32)), first, ClampedSwiglu(1.702, 7), second)
    ops.experts(x, empty(ops, 4, 32), experts, x)
    names = {"normalize", "gate", "activate", "route", "multiply", "clamped_swiglu", "add_parts"}
    assert {kernel.name for kernel in compiled.values()} == names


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
        (100, format_for("int4", 4096), False, "mma"),
        (100, format_for("int8", 4096), True, "mma"),
        (100, format_for("fp8", 4096), True, "mma"),
        (80, Format(8, 128, scale_type="float32", is_float=True), False, "bf16.bf16"),
        (80, Format(4, 16, levels=DOUBLED_FP4, steps="e4m3"), False, "bf16.bf16"),
    ],
    indirect=["compiled"],
    ids=str,
)
def test_quantized_products_use_one_type_for_every_batch(compiled, form, rounds, operands):
    ops = make_ops(torch.bfloat16)
    ops.int8_activations = ops.multiplies_fp8 = rounds
    for rows in [2, 16, 999, 1024]:
        x = empty(ops, rows, 4096)
        ops.linear(x, ops.blank(4096, 4096, form, 1, None), x)
    assert [operands in code for code in code_of(compiled, "multiply")] == [True, True]


def test_adapters_need_two_kernels_for_few_rows_and_two_for_many(compiled):
    ops = make_ops(torch.bfloat16)
    low_rank = ops.blank_low_rank(4096, (4096, 1024, 1024), slots=8, rank=64)
    for rows in [1, 16, 17, 999, 1024]:
        slots = torch.empty(rows, 1, dtype=torch.int32, device=META)
        ops.add_low_rank(empty(ops, rows, 6144), empty(ops, rows, 4096), low_rank, slots)
    assert [kernel.name for kernel in compiled.values()] == ["shrink", "expand"] * 2
    for kernel in compiled.values():
        assert "mma" in kernel.asm["ptx"], "tensor cores are unused"
        assert not kernel.metadata.launch_pdl, "a slot may have been written just before"
        assert "ld.global.b16" not in kernel.asm["ptx"], "numbers are loaded one at a time"


@pytest.mark.parametrize("form", [None, Format(4, 128, True, zero_points=True)], ids=str)
def test_one_row_fetches_its_weights_before_it_waits_for_its_input(compiled, form):
    ops = make_ops(torch.bfloat16)
    ops.linear(empty(ops, 1, 14336), ops.blank(4096, 14336, form, 1, None))
    (kernel,) = compiled.values()
    before, wait, after = kernel.asm["ptx"].partition("griddepcontrol.wait")
    assert bool(wait) == kernel.metadata.launch_pdl == (kernel.metadata.target.arch >= 90)
    assert "ld.global.cg.v4" in before
    assert "ld.global.cg" not in after
    assert ".ftz" not in kernel.asm["ptx"], "codes are subnormal floats, which would become zeros"
    assert kernel.metadata.shared < 1024, "weights or inputs change their layout"


@pytest.mark.parametrize("compiled", [80], indirect=True)
def test_experts_with_zero_points_and_their_own_orders(compiled):
    ops, form = make_ops(torch.bfloat16), Format(4, 128, True, zero_points=True, reordered=True)
    first, second = (ops.blank(*size, form, 128, None) for size in [(1536, 2048), (2048, 768)])
    x = empty(ops, 2, 2048)
    ops.experts(x, empty(ops, 2, 128), Experts(Routing(8), first, "silu", second), x)
    assert ["bf16.bf16" in code for code in code_of(compiled, "multiply")] == [True, True]


def test_sampling_needs_the_same_kernels_for_every_batch(compiled):
    ops, size = make_ops(torch.bfloat16), 128256
    for rows in [1, 4, 1024]:
        chosen = torch.empty(rows, dtype=torch.int32, device=META)
        ops.sampling.choose_best(empty(ops, rows, size), chosen)
        DeviceSampler(Cpu(Settings()), ops, floats(rows + 1, size), chosen)
    # To choose: greedily from the model's logits, greedily from edited scores, and at random.
    names = ["forbid_tokens", *["edit_scores"] * 2, *["summarize_chunks", "choose_token"] * 3]
    assert sorted(kernel.name for kernel in compiled.values()) == sorted(names)
    assert all("ld.global.v4" in code for code in code_of(compiled, "summarize_chunks"))
    assert not any("fma" in code for code in code_of(compiled, "edit_scores"))
