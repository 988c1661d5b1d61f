"""Builds the CPU kernels. Everything else is in pyproject.toml."""

import os
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class ParallelBuild(build_ext):
    """Compiles an extension's files side by side, since each instruction set takes a while."""

    def build_extension(self, extension: Extension) -> None:
        compile_files = self.compiler.compile

        def compile_each(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda each: compile_files([each], **options)[0], sources))

        self.compiler.compile = compile_each
        super().build_extension(extension)


kernels = Extension(
    "nereid.ops.cpu._kernels",
    sources=sorted(glob("backend_src/nereid/ops/cpu/csrc/*.c")),
    depends=sorted(glob("backend_src/nereid/ops/cpu/csrc/*.h")),
    # Contraction is off so that the compiler cannot round two shapes of a tile differently.
    # On Arm, scheduling before registers are allocated makes a tile spill its sums.
    extra_compile_args=[
        "-O2",
        "-g0",
        "-std=gnu11",
        "-ffp-contract=off",
        "-fno-schedule-insns",
        "-fvisibility=hidden",
    ],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    libraries=["m", "pthread"],
    py_limited_api=True,
    # Without a compiler the install goes on, and the engine uses the reference ops.
    optional=True,
)

setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": ParallelBuild},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
