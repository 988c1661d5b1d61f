"""Follows a page of the manual as a reader would, on ports of the test's own."""

import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from support.manual import ROOT, matches, steps
from support.server import LOOPBACK, NEREID, clean_environment, running, wait_until

PORTS = {"8000": "http_port", "8001": "grpc_port", "8002": "metrics_port", "9000": "api_port"}
PATH = os.pathsep.join(
    map(str, [NEREID.parent, *os.get_exec_path(), ROOT / ".clients/genai-perf/bin"])
)


def follow(page, folder, server=None):
    """Runs the page's steps in `folder`. A `server` stands in for the one that it starts."""
    for name in ("benchmarks", "model_repository"):
        if not (folder / name).exists():
            (folder / name).symlink_to(ROOT / name)
    variables, to_run = {}, list(steps(ROOT / page))
    assert to_run
    with ExitStack() as servers:
        for language, code, shown in to_run:
            command = aimed_at(server, code) if server else code
            if language == "python":
                command = shlex.join(["python", "-c", command])
            if command.startswith("perf_analyzer") and not shutil.which("perf_analyzer", path=PATH):
                pytest.skip("the rest of the page needs perf_analyzer: `make clients` installs it")
            if exported := re.match(r"export (\w+)=", command):
                name = exported[1]
                variables[name] = _run(f'{command}; printf %s "${name}"', folder, variables)
            elif re.match(r"nereid (serve|tritonserver) ", command):
                words = shlex.split(command.replace("0.0.0.0", "127.0.0.1"))[1:]
                words += LOOPBACK * (words[0] == "tritonserver")
                if server:
                    model = next(word for word in words if "/" in word)
                    assert model in server.process.args
                else:
                    server = servers.enter_context(running(folder, [NEREID, *words], **variables))
                _wait_for_log(server, aimed_at(server, shown))
            else:
                printed = _run(command, folder, variables)
                assert matches(shown, printed), f"{code}\n{printed}"


def aimed_at(server, text):
    """The text, with the server's ports in place of the default ones."""
    text = re.sub(r"^nereid (generate|chat|bench) ", r"\g<0>--url 127.0.0.1:8001 ", text)
    return re.sub(
        rf"(?<=127\.0\.0\.1:)({'|'.join(PORTS)})\b",
        lambda port: str(getattr(server, PORTS[port[0]])),
        text,
    )


def _run(command, folder, variables):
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


def _wait_for_log(server, shown):
    wait_until(lambda: matches(f"...{shown}...", server.log))
