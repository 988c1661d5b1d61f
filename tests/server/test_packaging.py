"""Installs that serve from outside the checkout. They borrow this environment's dependencies."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from nereid_client import Client
from support.models import greedy, sentencepiece_style_tokenizer
from support.server import ROOT, clean_environment, running

OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def run(*command, cwd=None, **variables):
    subprocess.run(command, cwd=cwd, env=clean_environment(**variables), check=True, timeout=200)


@pytest.mark.parametrize("source", ["wheel", "git, with no compiler"])
def test_an_install_serves(tmp_path, tiny, source):
    copy, environment = tmp_path / "copy", tmp_path / "environment"
    leftovers = shutil.ignore_patterns(".git", ".venv", ".*_cache", "*.so", "*.egg-info", "build")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=leftovers)
    venv.create(environment, symlinks=True)
    packages = next(environment.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = [environment / "bin/python", "-m", "pip", "install", "--ignore-installed", *OFFLINE]
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, copy)
        run(*install, *tmp_path.glob("*.whl"))
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "copy"]):
            run("git", *command, cwd=copy)
        run(*install, f"git+file://{copy}", CC="/no/such/compiler")
    shutil.rmtree(copy)

    with running(tmp_path, [environment / "bin/nereid", "serve", "--model", tiny[0]]) as server:
        with Client(server.url) as client:
            reply = client.generate("the sea", max_tokens=8)
        assert reply.token_ids == greedy(
            tiny[1], sentencepiece_style_tokenizer().encode("the sea"), 8
        )
        assert server.processes(str(packages / "nereid/model_repository/generator"))
        assert ("the CPU kernels were not built" in server.log) == (source != "wheel")
