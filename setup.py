"""Builds the CPU kernels. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "nereid.ops.cpu._kernels",
    sources=sorted(glob("backend_src/nereid/ops/cpu/csrc/*.c")),
    depends=sorted(glob("backend_src/nereid/ops/cpu/csrc/*.h")),
    # Contraction is off so that the compiler cannot round two shapes of a tile differently.
    extra_compile_args=["-O2", "-g0", "-std=gnu11", "-ffp-contract=off", "-fvisibility=hidden"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    libraries=["m", "pthread"],
    py_limited_api=True,
    # Without a compiler the install goes on, and the engine uses the reference ops.
    optional=True,
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
