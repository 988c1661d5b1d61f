"""Says why the tritonserver wheel cannot be installed on this host, if it cannot.

The Makefile runs this file before anything is installed, so it must run on an old Python alone.
"""

import platform
import sys

OLDEST_GLIBC = (2, 35)  # the wheel's tag is manylinux_2_35
PYTHONS = ("3.11", "3.12")  # the wheel needs NumPy 1, which has no build for a later one


def obstacles() -> "list[str]":
    found = []
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < OLDEST_GLIBC:
        has = "glibc " + version if library == "glibc" else "no glibc"
        found.append(
            f"the tritonserver wheel needs Linux with glibc 2.35 or later, and this has {has}: "
            "use Ubuntu 22.04, Debian 12 or later, or the Docker image"
        )
    python = ".".join(platform.python_version_tuple()[:2])
    if python not in PYTHONS:
        found.append(
            f"the server needs Python {' or '.join(PYTHONS)}, and this is {python}: "
            f"install with one of those, as in make run PYTHON=python{PYTHONS[-1]}"
        )
    return found


if __name__ == "__main__":
    sys.exit("\n".join(obstacles()) or None)
