import importlib.metadata
import importlib.util
import platform
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from nereid.errors import StartupError
from nereid.serving import host_check
from nereid.serving.tritonserver import tritonserver_command
from support.server import ROOT


def test_the_limits_are_those_of_the_installed_wheel():
    wheel = importlib.metadata.distribution("nvidia-pytriton")
    assert "manylinux_{}_{}_".format(*host_check.OLDEST_GLIBC) in wheel.read_text("WHEEL")
    stubs = wheel.locate_file("pytriton/tritonserver/python_backend_stubs")
    assert all((stubs / python).is_dir() for python in host_check.PYTHONS)
    assert host_check.obstacles() == []


@pytest.mark.parametrize(
    ("libc", "python", "message"),
    [
        (("glibc", "2.34"), "3.12.1", "glibc 2.35 or later, and this has glibc 2.34"),
        (("", ""), "3.11.9", "this has no glibc"),
        (("glibc", "2.41"), "3.13.0", "Python 3.11 or 3.12, and this is 3.13"),
        (("glibc", "2.35"), "3.12.1", r"install Nereid with its \[server\] extra"),
    ],
)
def test_a_missing_tritonserver_is_explained(monkeypatch, libc, python, message):
    monkeypatch.setattr(platform, "libc_ver", lambda: libc)
    monkeypatch.setattr(platform, "python_version_tuple", lambda: python.split("."))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(StartupError, match=message):
        tritonserver_command()


def test_make_stops_before_it_installs_anything(tmp_path):
    for name in ("Makefile", "pyproject.toml", "setup.py", "backend_src"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "sitecustomize.py").write_text(
        "import platform; platform.libc_ver = lambda: ('glibc', '2.31')"
    )
    command = ["make", "install", f"PYTHON=env PYTHONPATH={tmp_path} {sys.executable}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode
    assert "this has glibc 2.31" in done.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
@pytest.mark.parametrize("extra", ["server", "libraries"])
def test_pip_is_stopped_on_just_the_pythons_that_cannot_serve(extra, python):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    first = Requirement(project["optional-dependencies"][extra][0])
    assert first.name == project["name"]
    assert project["version"] not in first.specifier
    assert ".or.".join(host_check.PYTHONS) in str(first.specifier)
    assert first.marker.evaluate({"python_version": python}) == (python not in host_check.PYTHONS)
