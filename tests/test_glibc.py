"""The oldest glibc and libstdc++ that are stated, against what the binaries ask for."""

import importlib.metadata
import re
import subprocess
from pathlib import Path

from nereid.ops.cpu import _kernels
from nereid.serving.host_check import OLDEST_GLIBC
from support.server import ROOT

# The first GCC whose libstdc++ has each version of its symbols.
GCC_OF_GLIBCXX = {(3, 4, 29): 11, (3, 4, 30): 12, (3, 4, 31): 13, (3, 4, 32): 13, (3, 4, 33): 14}


def binaries(distribution):
    for file in importlib.metadata.files(distribution):
        if ".so" in file.suffixes or not file.suffix:
            with Path(file.locate()).open("rb") as opened:
                if opened.read(4) == b"\x7fELF":
                    yield file.locate()


def newest_needed(library):
    """Of a library's symbol versions, the newest that Triton, torch or the kernels ask for."""
    files = [*binaries("nvidia-pytriton"), *binaries("torch"), _kernels.__file__]
    headers = subprocess.check_output(["objdump", "--private-headers", *files], text=True)
    versions = re.findall(rf"^ +0x.* {library}_([\d.]+)$", headers, re.MULTILINE)
    return max(tuple(map(int, version.split("."))) for version in versions)


def test_the_stated_glibc_is_the_newest_that_a_binary_needs():
    # Only a library for Python 3.13 needs 2.35, and the rest 2.34. But it sets the wheel's tag,
    # and pip refuses the wheel on anything older than that.
    needed = newest_needed("GLIBC")
    assert needed == OLDEST_GLIBC
    for path in ("README.md", "backend_src/nereid/serving/host_check.py"):
        stated = re.findall(r"glibc\s+(\d+)\.(\d+)", (ROOT / path).read_text())
        assert {(int(major), int(minor)) for major, minor in stated} == {needed}, path


def test_the_stated_libstdcxx_is_the_newest_that_a_binary_needs():
    gcc = GCC_OF_GLIBCXX[newest_needed("GLIBCXX")]
    assert f"GCC {gcc}'s libstdc++" in (ROOT / "docs/troubleshooting.md").read_text()
