"""Which instruction sets are offered, and what is particular to AMX's tiles."""

import subprocess
from pathlib import Path

import pytest
import torch

from nereid.ops import cpu
from nereid.ops.cpu import CpuOps
from nereid.ops.quantized import Format
from support.kernels import QEMU, X86_SETS, has_arm_tools, load, source_of
from support.quantized import random_codes

NEEDS = {
    "avx512bf16": {"avx512_bf16", "avx512_vnni"},
    "avx512vnni": {"avx512_vnni"},
    "avx512": {"avx512bw"},
    "avx2": {"avx2", "fma"},
    "neon": {"asimddp"},
    "portable": set(),
}


def test_the_sets_on_offer_are_those_that_linux_reports(pytestconfig):
    """A sandbox may leave the newest extensions out of its report, or refuse AMX."""
    if pytestconfig.getoption("best_kernels"):
        pytest.skip("the offer is replaced")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    offered = [name for name in cpu.instruction_sets() if name not in ("amx", "avxvnni")]
    assert [name for name in NEEDS if NEEDS[name] <= flags and name not in offered] == []
    assert offered == [name for name in NEEDS if name in offered]


@pytest.mark.skipif("avx2" not in cpu.instruction_sets(), reason="emulation needs AVX2")
@pytest.mark.parametrize("is_refused", [False, True])
def test_amx_is_offered_only_with_permission(emulated_library, tmp_path, monkeypatch, is_refused):
    if is_refused:
        monkeypatch.setenv("REFUSE_AMX", "1")
    copy = tmp_path / "_kernels.so"  # a library that is loaded already would not ask again
    copy.write_bytes(emulated_library(source_of("amx")).read_bytes())
    assert load(copy).instruction_sets() == [*X86_SETS[is_refused:], "portable"]


@pytest.mark.skipif(not has_arm_tools(), reason="no cross compiler or no QEMU")
@pytest.mark.parametrize(
    ("processor", "sets"), [("neoverse-n1", ["neon", "portable"]), ("cortex-a72", ["portable"])]
)
def test_neon_is_offered_only_with_dot_products(remote_kernels, processor, sets):
    command = [QEMU, "-cpu", processor, remote_kernels(source_of("neon")).program]
    assert subprocess.check_output(command, input="", text=True).split() == sets


@pytest.mark.kernels(["amx"])
@pytest.mark.parametrize(
    ("format", "inputs"),
    [(None, 1), (None, 35), (None, 2100), (Format(8, 0), 33), (Format(4, 32), 544)],
    ids=str,
)
def test_tiles_take_nothing_from_other_rows_or_from_the_next_strip(kernels, format, inputs):
    torch.manual_seed(0)
    ops = CpuOps(torch.bfloat16, kernels, threads=2)
    ops.int8_activations = True
    weight = random_codes(format, 80, inputs) if format else torch.randn(80, inputs)
    matrix, x = ops.matrix(weight), torch.randn(270, inputs)
    expected = torch.cat([ops.linear(row, matrix) for row in x[:40].split(1)])[::2, :16]
    assert expected.isfinite().all()
    matrix.data[0, 1:] = -1  # NaN, as weights and as scales
    x[1::2] = torch.nan
    for rows in (1, 9, 16, 17, 31, 33, 49, 270):
        actual = ops.linear(x[:rows], matrix)[:40:2, :16]
        assert torch.equal(actual, expected[: len(actual)])
