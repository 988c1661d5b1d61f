"""Builds the kernels with AVX-512 emulated."""

import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import nereid.ops.cpu

SOURCES = Path(nereid.ops.cpu.__file__).parent / "csrc"
INSTRUCTION_SETS = ["avx512bf16", "avx2", "portable"]


def build_emulated(folder):
    compiler = ["cc", "-fPIC", "-O1", "-std=gnu11", "-ffp-contract=off", "-w", "-Wno-psabi"]
    emulated, library = folder / "emulated.o", folder / "_kernels.so"
    headers = Path(__file__).parent / "emulated"
    # Unrolled, emulated vectors take several times as long to compile.
    flags = [f"-I{headers}", "-mavx2", "-DUNROLL="]
    source = SOURCES / "isa_avx512bf16.c"
    subprocess.run([*compiler, *flags, "-c", source, "-o", emulated], check=True)
    # The module offers the emulated kernels under every name, whatever the processor.
    names = ["-Drun_avx2=run_avx512bf16", "-Drun_portable=run_avx512bf16"]
    flags = [*names, "-D__builtin_cpu_supports(x)=1", f"-I{sysconfig.get_path('include')}"]
    inputs = [SOURCES / "module.c", SOURCES / "pool.c", emulated]
    subprocess.run([*compiler, *flags, "-shared", *inputs, "-lm", "-o", library], check=True)
    return importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("emulated._kernels", library)
    )
