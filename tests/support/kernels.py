"""Builds the kernels for instruction sets that this processor lacks."""

import hashlib
import importlib.util
import shutil
import subprocess
import sysconfig
from pathlib import Path

from filelock import FileLock

import nereid.ops.cpu

SOURCES = Path(nereid.ops.cpu.__file__).parent / "csrc"
SERVER = Path(__file__).parent / "kernel_server.c"
EMULATED_HEADERS = Path(__file__).parent / "emulated"
X86_SETS = ["amx", "avx512bf16", "avx512vnni", "avx512", "avxvnni", "avx2"]
INSTRUCTION_SETS = [*X86_SETS, "neon", "portable"]
# How the sets multiply, as nereid.ops.cpu says.
IN_BFLOAT16 = {"amx", "avx512bf16"}
IN_SHORTS = {"avx512vnni", "avx512", "avxvnni", "avx2"}
WITHOUT_FULL_BYTES = {"avx512", "avx2"}

FLAGS = ["-std=gnu11", "-ffp-contract=off", "-fwrapv", "-w", "-Wno-psabi", f"-I{SOURCES}"]
# Unrolled, emulated vectors take several times as long to compile.
EMULATION = [f"-I{EMULATED_HEADERS}", "-O1", "-mavx2", "-mfma", "-mf16c", "-DUNROLL="]
ARM_TOOLS = ARM_COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"


def source_of(name):
    return SOURCES / f"isa_{'avx512bf16' if name == 'amx' else name}.c"


def _alone(source):
    """Flags that make the sets of one file stand for all the others, which are then not built."""
    own = source.stem.removeprefix("isa_")
    return [
        f"-D{name}_kernels={own}_kernels" for name in INSTRUCTION_SETS if source_of(name) != source
    ]


def _compile(compiler, flags, main, source, target):
    inputs = [main, SOURCES / "pool.c", source, "-lm", "-lpthread"]
    subprocess.run([compiler, *FLAGS, *flags, *_alone(source), *inputs, "-o", target], check=True)
    return target


def build_emulated(source, cache):
    """A build takes half a minute, so processes and runs share it until a source file changes."""
    files = sorted([*SOURCES.iterdir(), *EMULATED_HEADERS.iterdir(), Path(__file__)])
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    library = cache / f"{source.stem}-{digest[:16]}.so"
    flags = [*EMULATION, "-fPIC", "-shared", f"-I{sysconfig.get_path('include')}"]
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".part")
            _compile("cc", flags, SOURCES / "module.c", source, unfinished).rename(library)
    return library


def load(library):
    return importlib.util.module_from_spec(
        importlib.util.spec_from_file_location("emulated._kernels", library)
    )


def build_sanitized(source, folder):
    """Gives the command that starts the server."""
    flags = [*EMULATION, "-g", "-fsanitize=address"]
    return [_compile("cc", flags, SERVER, source, folder / "server")]


def has_arm_tools():
    return all(map(shutil.which, ARM_TOOLS))


def build_for_arm(folder):
    """Optimized as an install is. Gives the command that starts the server."""
    server = _compile(
        ARM_COMPILER,
        ["-O2", "-fno-schedule-insns", "-static"],
        SERVER,
        source_of("neon"),
        folder / "server",
    )
    return [QEMU, "-cpu", "neoverse-n1", server]
