"""Times a two-token request, a guided one and health beside each kind of heavy neighbour.

Run it with `make neighbours`, which puts the tests' tiny model and heavy requests on the path.
"""

import argparse
import asyncio
import json
import resource
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil

KINDS = (
    *("oversized_reply", "large_reply", "costly_guides", "large_guides"),
    *("huge_prompts", "many_streams", "long_list", "long_list_of_beams"),
)
MAX_SECONDS, MAX_GROWTH_MB = 2, 500
LOAD_SECONDS = 10  # for a load that does not end by itself
SMALL = {"prompt": "a", "max_tokens": 2}


@dataclass
class Figures:
    seconds: float = 0
    statuses: Counter[int] = field(default_factory=Counter)
    health: Counter[int] = field(default_factory=Counter)
    growth_mb: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def passes(self) -> bool:
        is_served = self.statuses.keys() == self.health.keys() == {200}
        is_small = max(self.growth_mb.values()) <= MAX_GROWTH_MB
        return is_served and is_small and self.seconds <= MAX_SECONDS


def bring_load(kind: str, url: str, api_url: str) -> None:
    """Runs in a process of its own, so that it does not delay the requests that are timed."""

    async def run() -> None:
        server = SimpleNamespace(url=url, api_url=api_url)
        opened = import_module("soak.neighbours").neighbours_of(server)
        async with opened as neighbours, getattr(neighbours, kind)() as load:
            await (load if isinstance(load, asyncio.Future) else asyncio.sleep(LOAD_SECONDS))

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(run())


def status_of(url: str, body: Any = None) -> int:
    try:
        with urllib.request.urlopen(url, body and json.dumps(body).encode(), timeout=120) as reply:
            return int(reply.status)
    except urllib.error.HTTPError as refusal:
        return refusal.code


def measure(server: Any, kind: str, pool: ProcessPoolExecutor) -> Figures:
    figures, before = Figures(), {x: x.memory_info().rss for x in server.processes()}
    load = pool.submit(bring_load, kind, server.url, server.api_url)
    # Separate requests are served in order, so only a more urgent one passes a queue of them.
    small = SMALL | {"priority": -1 if kind == "many_streams" else 0}
    while not load.done():
        guide = f"[a-z]+|{time.monotonic_ns()}"  # a new one, which has to be compiled
        for body in (small, small | {"guided_regex": guide}):
            started = time.monotonic()
            figures.statuses[status_of(f"{server.api_url}/v1/completions", body)] += 1
            figures.seconds = max(figures.seconds, time.monotonic() - started)
        figures.health[status_of(f"{server.api_url}/health")] += 1
        for process in server.processes():
            with suppress(psutil.NoSuchProcess):
                name, grown = _name(process), process.memory_info().rss - before.get(process, 0)
                figures.growth_mb[name] = max(figures.growth_mb[name], grown / 1e6)
        time.sleep(0.05)
    load.result()
    return figures


def _name(process: psutil.Process) -> str:
    for word in process.cmdline():
        if word.startswith("nereid."):
            return word.rpartition(".")[2]
        if word.endswith("/model.py"):
            return Path(word).parts[-3]
    return process.name()


@contextmanager
def tiny_server() -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as name:
        model = Path(name, "model")
        import_module("support.models").save_tiny(model, max_position_embeddings=65536)
        flags = "--threads=1", "--kv-cache-tokens=262144"
        with import_module("support.server").serving(Path(name), model, *flags) as server:
            yield server


def main() -> int:
    parser = argparse.ArgumentParser("make neighbours", description=__doc__)
    parser.add_argument("--kind", action="append", choices=KINDS, help="Default: all of them.")
    kinds, failed = parser.parse_args().kind or KINDS, []
    with tiny_server() as server, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        status_of(f"{server.api_url}/v1/completions", SMALL | {"guided_regex": "a+"})
        print("| neighbour | slowest small request, s | its statuses | health | most growth, MB |")
        print("| --- | --- | --- | --- | --- |")
        for kind in kinds:
            figures = measure(server, kind, pool)
            growth, name = max((mb, name) for name, mb in figures.growth_mb.items())
            print(
                f"| {kind} | {figures.seconds:.2f} | {dict(figures.statuses)} | "
                f"{dict(figures.health)} | {growth:.0f} ({name}) |",
                flush=True,
            )
            failed += [] if figures.passes() else [kind]
            import_module("support.server").wait_until(lambda: not server.metric("kv_pages_used"))
    print(f"over {MAX_SECONDS} s or {MAX_GROWTH_MB} MB, or not served: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
