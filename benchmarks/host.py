"""Whether the host keeps up with a fast device: `make host`. It needs no GPU and no download.

A server on a stand-in device, whose step takes 8 ms, is kept full through Triton's `ensemble` and
then through the gateway. Further flags go to `nereid serve`.
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from multiprocessing.sharedctypes import RawArray
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import psutil
import stand_in_device

from nereid.processes import collect_garbage_seldom
from nereid_client import AsyncClient

sys.path.append(str(Path(__file__).with_name("race")))
from own_server import OwnServer, serving

PROMPT_TOKENS, REPLY_TOKENS = 128, (128, 384)
WARM_SECONDS = 4
CORES_A_CLIENT = 4
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}


def requests(seed: object) -> Iterator[tuple[list[int], int]]:
    """Prompts, and the lengths of their replies."""
    pick = random.Random(repr(seed))
    while True:
        prompt = pick.choices(range(stand_in_device.WORDS), k=PROMPT_TOKENS)
        yield prompt, pick.randint(*REPLY_TOKENS)


def engine_alone(folder: Path, streams: int, steps: int = 600) -> float:
    """The engine's CPU time a token in this process, with no socket, in microseconds."""
    from nereid.engine.startup import start_engine
    from nereid.model.checkpoint import open_model
    from nereid.options import Options
    from nereid.settings import Settings

    stand_in_device.install(folder)
    settings = Settings(model=str(folder), max_batch_size=streams, kv_cache_tokens=1024 * streams)
    engine = start_engine(settings, open_model(settings))
    collect_garbage_seldom()
    unsent, free_streams, tokens, seconds = enumerate(requests("alone")), streams, 0, 0.0
    for _ in range(steps):
        arrivals = [next(unsent) for _ in range(free_streams)]
        started = time.thread_time()
        for number, (prompt, length) in arrivals:
            engine.submit(str(number), prompt, Options(max_tokens=length, **GREEDY))
        outputs = engine.step()
        seconds += time.thread_time() - started
        free_streams = sum(output.is_last for output in outputs)
        tokens += sum(len(output.ids) for output in outputs)
    return 1e6 * seconds / tokens


async def keep_asking(url: str, streams: int, totals: Any) -> None:
    """Adds the tokens and the responses that arrive to `totals`, for ever."""

    async def by_grpc(prompt: str, length: int) -> AsyncIterator[int]:
        async for part in client.stream(prompt, max_tokens=length, **GREEDY):
            yield len(part.token_ids)

    async def by_gateway(prompt: str, length: int) -> AsyncIterator[int]:
        body = {"prompt": prompt, "max_tokens": length, "stream": True} | GREEDY
        async with session.post(f"{url}/v1/completions", json=body) as response:
            async for line in response.content:
                if words := line.count(b" w"):
                    yield words

    async def one_stream(seed: object) -> None:
        ask = by_gateway if url.startswith("http") else by_grpc
        for prompt, length in requests(seed):
            missing = length
            async for tokens in ask("".join(f" w{token}" for token in prompt), length):
                totals[0], totals[1], missing = totals[0] + tokens, totals[1] + 1, missing - tokens
            if missing:
                raise SystemExit(f"a reply lacks {missing} of its {length} tokens")

    connector = aiohttp.TCPConnector(limit=0)
    async with AsyncClient(url) as client, aiohttp.ClientSession(connector=connector) as session:
        await asyncio.gather(*(one_stream((os.getpid(), n)) for n in range(streams)))


def run_client(url: str, streams: int, totals: Any) -> None:
    asyncio.run(keep_asking(url, streams, totals))


def measure(server: OwnServer, url: str, folder: Path, streams: int, seconds: float) -> Any:
    count = max(1, len(os.sched_getaffinity(0)) // CORES_A_CLIENT)
    totals, spawn = [RawArray("q", 2) for _ in range(count)], multiprocessing.get_context("spawn")
    clients = [
        spawn.Process(target=run_client, args=(url, len(range(n, streams, count)), own))
        for n, own in enumerate(totals)
    ]

    def readings() -> Counter[str]:
        found: Any = server.cpu_seconds()
        found["clients"] = sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in clients)
        found["tokens"], found["responses"] = map(sum, zip(*totals, strict=True))
        found["busy"], found["time"] = stand_in_device.busy_seconds(folder)[0], time.monotonic()
        return Counter(found)

    for client in clients:
        client.start()
    try:
        while all(each.is_alive() for each in clients) and not all(own[0] for own in totals):
            time.sleep(0.1)
        time.sleep(WARM_SECONDS)
        before = readings()
        time.sleep(seconds)
        (spent := readings()).subtract(before)
        if not all(each.is_alive() for each in clients):
            raise SystemExit("a client failed")
    finally:
        for client in clients:
            client.kill()
    tokens, responses, busy, elapsed = map(spent.pop, ("tokens", "responses", "busy", "time"))
    return {
        "tokens a second": f"{tokens / elapsed:,.0f}",
        "the device is idle": f"{max(0, 1 - busy / elapsed):.0%}",
        "tokens a response": f"{tokens / responses:.1f}",
    } | {
        f"{name}: µs a token (cores)": f"{1e6 * used / tokens:.1f} ({used / elapsed:.2f})"
        for name, used in spent.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=8, help="measured, for each way in")
    parser.add_argument("--engine-only", action="store_true", help="needs no Triton")
    arguments, flags = parser.parse_known_args()
    streams = arguments.streams
    with TemporaryDirectory() as name:
        stand_in_device.save_model(folder := Path(name))
        cores, most = len(os.sched_getaffinity(0)), streams / stand_in_device.STEP_SECONDS
        print(f"{cores} cores. The device can make {most:,.0f} tokens a second.")
        print(f"The engine alone takes {engine_alone(folder, streams):.1f} µs a token.", flush=True)
        if arguments.engine_only:
            return
        sizes = [f"--max-batch-size={streams}", f"--kv-cache-tokens={1024 * streams}"]
        command = [sys.executable, stand_in_device.__file__]
        with serving([f"--model={folder}", "--device=cpu", *sizes, *flags], command) as server:
            grpc, gateway = (
                measure(server, url, folder, streams, arguments.seconds)
                for url in (server.url, server.gateway_url)
            )
    print("\n| | gRPC | the gateway |\n| --- | ---: | ---: |")
    for row in grpc:
        print(f"| {row} | {grpc[row]} | {gateway[row]} |")


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
