"""Other projects' clients, each in its own environment: `make clients`."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.models import SMOL
from support.server import ROOT, serving

HERE = Path(__file__).parent
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_MODE": "PRODUCTION",  # or it reads any .env above it
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    flags = ["--dtype=float32", "--no-gateway"]
    with serving(tmp_path_factory.mktemp("server"), SMOL, *flags) as started:
        yield started


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory, smol_tokenizer):
    folder = tmp_path_factory.mktemp("tokenizer")
    smol_tokenizer.save_pretrained(folder, save_jinja_files=False)
    return folder


@pytest.fixture(scope="module")
def run_client(server, tmp_path_factory):
    """Gives what it printed. It inherits no variable: no key, proxy or exporter of the user's."""

    def run(environment, program, *arguments):
        home, programs = (
            tmp_path_factory.mktemp(environment),
            ROOT / ".clients" / environment / "bin",
        )
        assert programs.exists(), "run `make clients`"
        strays = home / "strays"
        fence = {
            "PYTHONPATH": str(HERE / "fence"),
            "FENCE_PORTS": f"{server.http_port} {server.metrics_port} {server.api_port}",
            "FENCE_LOG": str(strays),
        }
        done = subprocess.run(
            [programs / program, *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=280,
            cwd=home,
            env=OFFLINE | fence | {"HOME": str(home), "PATH": f"{programs}:{os.defpath}"},
        )
        assert not strays.exists(), f"it tried to reach {strays.read_text()}"
        assert done.returncode == 0, done.stdout + done.stderr
        server.wait_until_idle()
        return done.stdout

    return run


@pytest.fixture(scope="module")
def run_script(run_client):
    """One of programs/, which prints its findings as JSON on its last line."""

    def run(environment, name, *arguments):
        printed = run_client(environment, "python", HERE / "programs" / name, *arguments)
        return json.loads(printed.splitlines()[-1])

    return run
