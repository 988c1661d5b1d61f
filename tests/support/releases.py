"""The released commits, whose programs and files must keep working."""

import io
import subprocess
import sys
import tarfile

import pytest

from support.server import ROOT, clean_environment

RELEASES = ["e24e71e"]


def unpack(commit, folder):
    command = ["git", "-C", ROOT, "archive", commit, "backend_src", "client", "model_repository"]
    archive = subprocess.run(command, capture_output=True, timeout=60)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


def run_released(folder, program, *arguments):
    """Gives what the program prints, in a process whose packages are those unpacked in `folder`."""
    check = f"import nereid; assert nereid.__file__.startswith({str(folder)!r})\n"
    return subprocess.check_output(
        [sys.executable, "-c", check + program, *map(str, arguments)],
        env=clean_environment(PYTHONPATH=f"{folder}/backend_src:{folder}/client"),
        timeout=300,
    )
