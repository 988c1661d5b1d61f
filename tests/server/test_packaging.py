"""Installs that serve from outside the checkout. They borrow this environment's dependencies."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import urllib.request
import venv
from importlib.metadata import distribution

import pytest
import yaml
from packaging.requirements import Requirement

from nereid.devices.gaudi.variables import VARIABLES
from nereid_client import Client
from support.models import greedy, sentencepiece_style_tokenizer, user
from support.server import LOOPBACK, NEREID, ROOT, clean_environment, gateway_for, running

OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def run(*command, cwd=None, **variables):
    subprocess.run(command, cwd=cwd, env=clean_environment(**variables), check=True, timeout=500)


@pytest.mark.long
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
        (engine,) = server.engines()
        assert str(packages) in engine.environ()["PYTHONPATH"]
        assert urllib.request.urlopen(f"{server.api_url}/health", timeout=30).status == 200
        assert ("the CPU kernels were not built" in server.log) == (source != "wheel")


def needed_by(name, extras):
    """The names of a package and of all that pip would install with it."""
    found, unread = set(), [(name, extra) for extra in ("", *extras)]
    while unread:
        found.add(entry := unread.pop())
        for needed in map(Requirement, distribution(entry[0]).requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": entry[1]}):
                unread += {(needed.name, extra) for extra in ("", *needed.extras)} - found
    return {name for name, _ in found}


def nereid_among(names, environment):
    """The `nereid` command of a new environment, which has links to these packages and no more."""
    venv.create(environment, symlinks=True)
    packages = next(environment.glob("lib/*/site-packages"))
    for package in map(distribution, names):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))
    return [environment / "bin/python", NEREID]


@pytest.mark.long
def test_the_backend_and_gateway_extras_each_hold_all_that_their_part_needs(tmp_path, tiny):
    backend = {*needed_by("nereid-llm", ["backend"]), "nvidia-pytriton"}  # for the user's Triton
    gateway = needed_by("nereid-llm", ["gateway"])
    assert "starlette" not in backend
    assert not {"torch", "transformers", "tokenizers"} & gateway
    command = [*nereid_among(backend, tmp_path / "backend"), "tritonserver", *LOOPBACK]
    command += ["--model-repository", ROOT / "model_repository"]
    expected = greedy(tiny[1], sentencepiece_style_tokenizer().encode("the sea"), 8)
    with (
        running(tmp_path, command, NEREID_MODEL=str(tiny[0])) as server,
        gateway_for(server, nereid_among(gateway, tmp_path / "gateway")) as post,
    ):
        assert sysconfig.get_path("purelib") not in server.engines()[0].environ()["PYTHONPATH"]
        asked = {"prompt": "the sea", "max_tokens": 8, "temperature": 0, "return_token_ids": True}
        assert post("/v1/completions", asked)[1]["choices"][0]["token_ids"] == expected
        asked = {"messages": user("a"), "guided_choice": ["yes"]}
        assert post("/v1/chat/completions", asked)[1]["choices"][0]["message"]["content"] == "yes"
        assert post("/v1/messages", {"messages": user("a"), "max_tokens": 1})[0] == 200
        assert post("/v1/responses", {"input": "a", "max_output_tokens": 16})[0] == 200


def test_the_gaudi_image_asks_for_no_torch_of_its_own():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]

    def packages(*names):
        for needed in (Requirement(line) for name in names for line in extras[name]):
            yield from packages(*needed.extras) if needed.name == "nereid-llm" else [needed.name]

    assert "[gaudi,gateway,tritonserver]" in (ROOT / "Dockerfile.gaudi").read_text()
    expected = {*packages("server"), "optimum-habana"} - {"torch", "matplotlib"}
    assert {*packages("gaudi", "gateway", "tritonserver")} == expected


def test_the_gaudi_profile_passes_on_tgis_variables():
    service = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["gaudi"]
    assert {*VARIABLES, "QUANT_CONFIG", "PT_HPU_LAZY_MODE"} <= service["environment"].keys()
