"""Follows the README and the guides as a reader would, and runs the examples."""

import ast
import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from support.manual import PAGES, ROOT, matches, transcript
from support.models import SMOL
from support.server import NEREID, clean_environment, running, wait_until

# The other pages use the server that the tests share, which is the first guide's in float32.
STARTS_ITS_OWN = ("production.md", "your-triton.md")
LOOPBACK = [f"--{name}-address=127.0.0.1" for name in ("http", "grpc", "metrics")]
PORTS = {"8000": "http_port", "8001": "grpc_port", "8002": "metrics_port", "9000": "api_port"}
PATH = os.pathsep.join(
    map(str, [NEREID.parent, *os.get_exec_path(), ROOT / ".clients/genai-perf/bin"])
)


def aimed_at(server, text):
    """The text, with the server's ports in place of the default ones."""
    text = re.sub(r"^nereid (generate|chat|bench) ", r"\g<0>--url 127.0.0.1:8001 ", text)
    return re.sub(
        rf"(?<=127\.0\.0\.1:)({'|'.join(PORTS)})\b",
        lambda port: str(getattr(server, PORTS[port[0]])),
        text,
    )


def shell(command, folder, variables):
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command],
        cwd=folder,
        env=clean_environment(PATH=PATH, **variables),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def start(command, folder, variables):
    _, *arguments = shlex.split(command.replace("0.0.0.0", "127.0.0.1"))
    arguments += LOOPBACK * (arguments[0] == "tritonserver")
    return running(folder, [NEREID, *arguments], **variables)


def wait_for_log(server, shown):
    wait_until(lambda: matches(f"...{shown}...", server.log))


@pytest.mark.parametrize("page", [*filter(transcript, PAGES)], ids=lambda page: page.name)
def test_a_guide_prints_what_it_shows(page, request, tmp_path):
    for name in ("benchmarks", "model_repository"):
        (tmp_path / name).symlink_to(ROOT / name)
    server = None if page.name in STARTS_ITS_OWN else request.getfixturevalue("server")
    variables = {}
    with ExitStack() as servers:
        for command, shown in transcript(page):
            if command.startswith("perf_analyzer") and not shutil.which("perf_analyzer", path=PATH):
                pytest.skip("the rest of the page needs perf_analyzer: `make clients` installs it")
            if exported := re.match(r"export (\w+)=", command):
                name = exported[1]
                variables[name] = shell(f'{command}; printf %s "${name}"', tmp_path, variables)
                continue
            if re.match(r"nereid (serve|tritonserver) ", command):
                if server:
                    assert command == f"nereid serve {SMOL}"
                else:
                    server = servers.enter_context(start(command, tmp_path, variables))
                wait_for_log(server, aimed_at(server, shown))
            else:
                printed = shell(aimed_at(server, command), tmp_path, variables)
                assert matches(shown, printed), f"{command}\n{printed}"


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda x: x.name)
def test_an_example_prints_what_its_docstring_says(path, server, capsys):
    source = aimed_at(server, path.read_text())
    _, shown = ast.get_docstring(ast.parse(source)).split("It prints:")
    exec(compile(source, path, "exec"), {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert matches(shown, printed), printed
