"""Starts `nereid serve`, and measures what its processes cost."""

import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import psutil

PORTS = ("http", "grpc", "metrics", "api")
READY_SECONDS = 600
IDLE_SECONDS = 10
NEREID = (str(Path(sys.executable).with_name("nereid")),)
# What tells each part's processes, in their command lines. Only the engine's has -S.
PARTS = {
    "engine": " -S ",
    "preprocessing": "/preprocessing/",
    "generator": "/generator/",
    "postprocessing": "/postprocessing/",
    "Triton": "/tritonserver ",
    "gateway": "nereid.gateway",
}


class OwnServer:
    def __init__(self, flags: list[str], log: Path, program: Sequence[str]) -> None:
        with ExitStack() as held:
            listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PORTS]
            ports = dict(zip(PORTS, (each.getsockname()[1] for each in listeners), strict=True))
        self.url, self.gateway_url = (
            f"127.0.0.1:{ports['grpc']}",
            f"http://127.0.0.1:{ports['api']}",
        )
        self._health, self._log = f"http://127.0.0.1:{ports['http']}/v2/health/ready", log
        command = [*program, "serve", *flags]
        command += [f"--{name}-port={port}" for name, port in ports.items()]
        with log.open("w") as output:
            self.process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)

    def wait_until_ready(self) -> None:
        started = time.perf_counter()
        while self.process.poll() is None and time.perf_counter() < started + READY_SECONDS:
            with suppress(OSError), urllib.request.urlopen(self._health, timeout=1):
                self._ready_seconds = time.perf_counter() - started
                return
            time.sleep(0.1)
        raise SystemExit(f"the server did not start:\n{self._log.read_text()}")

    def cpu_seconds(self) -> dict[str, float]:
        """The CPU time that each part of the server has used so far."""
        family = {each: " ".join(each.cmdline()) for each in self.process.children(recursive=True)}
        return {
            part: _cpu_seconds([each for each, command in family.items() if mark in command])
            for part, mark in PARTS.items()
        }

    def footprint(self) -> dict[str, float]:
        """Start-up time, memory and idle CPU. Memory includes the KV pool, so keep that small."""
        time.sleep(2)
        family = [self.process, *self.process.children(recursive=True)]
        before = _cpu_seconds(family)
        time.sleep(IDLE_SECONDS)
        busy = _cpu_seconds(family) - before
        weights = re.search(r"weights take ([\d.]+) MiB on cpu", self._log.read_text())
        held = sum(process.memory_full_info().pss for process in family)
        return {
            "ready, s": self._ready_seconds,
            "memory beyond weights, MB": (held - (float(weights[1]) * 2**20 if weights else 0))
            / 1e6,
            "idle, % of a core": 100 * busy / IDLE_SECONDS,
        }


@contextmanager
def serving(flags: list[str], program: Sequence[str] = NEREID) -> Iterator[OwnServer]:
    with NamedTemporaryFile() as log:
        server = OwnServer(flags, Path(log.name), program)
        try:
            server.wait_until_ready()
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):  # one that did not start
                server.process.terminate()
            server.process.wait(60)


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
