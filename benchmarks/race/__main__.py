"""Races Nereid, through its gateway, against other servers and the machine's limits."""

import argparse
import asyncio
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from limits import Limits, weight_count
from matplotlib.figure import Figure
from own_server import OwnServer, serving
from workloads import SHORT_WORKLOADS, WORKLOADS, Workload, interference

from nereid import LLM
from nereid.cli.bench import run as bench
from nereid.cli.bench.targets import Stream, open_target
from nereid.model.checkpoint import open_checkpoint

OWN = {
    "16 bits": [],
    "file": [],  # a quantized one, as it is
    "int8": ["--quantize=int8"],
    "W8A8": ["--quantize=int8", "--int8-activations"],
}
SETTLE_SECONDS = 1.5
Runner = Callable[[Workload, object], Awaitable[float]]
Table = dict[str, dict[str, float]]  # by row, then by column


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    add = parser.add_argument
    about = "OpenAI-compatible servers of the same model, as in llama.cpp=http://127.0.0.1:8080."
    add("peers", nargs="*", metavar="NAME=URL", help=about)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parts, about = [*WORKLOADS, "costs"], "The costs are start-up, memory, idling and stalls."
    add("--only", nargs="+", choices=parts, default=parts, help=about)
    add("--own", nargs="+", choices=OWN, default=["16 bits", "int8"], help="Nereid's precisions.")
    add("--short", action="store_true", help="Fewer tokens, for a billion weights or more.")
    add("--overheads", action="store_true", help="Also gRPC, the engine alone, and CPU times.")
    add("--rounds", type=int, default=3, help="Of the workloads with one request.")
    add("--long-rounds", type=int, default=1, help="Of the others, which take minutes.")
    add("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if not all("=" in peer for peer in arguments.peers):
        parser.error("a peer is NAME=URL")
    return arguments


@asynccontextmanager
async def connected(url: str) -> AsyncIterator[Stream]:
    bench.add_arguments(parser := argparse.ArgumentParser())
    async with open_target(parser.parse_args(["--url", url, "--timeout", "1800"])) as stream:
        await stream("Hello", 16, lambda: None)
        yield stream


async def served(stream: Stream, workload: Workload, seed: object) -> float:
    return await workload.rate(stream, seed)


def metered(runner: Runner, server: OwnServer, spent: dict[str, float]) -> Runner:
    """Leaves in `spent` what each of the server's parts took in its last run, in µs a token."""

    async def run(workload: Workload, seed: object) -> float:
        before, rate = server.cpu_seconds(), await runner(workload, seed)
        for part, seconds in server.cpu_seconds().items():
            spent[part] = 1e6 * (seconds - before[part]) / workload.counted()
        return rate

    return run


@cache
def engine(model: str, streams: int) -> LLM:
    return LLM(model, speculation="off", max_batch_size=streams)


async def in_process(model: str, workload: Workload, seed: object) -> float:
    return workload.rate_in_process(engine(model, workload.streams), seed)


async def turn(runner: Runner, workload: Workload, seed: object) -> float:
    """Times a workload after a pause and a warm-up, as the last server may still spin a core."""
    await asyncio.sleep(SETTLE_SECONDS)
    await runner(replace(workload, requests=1, prompt=(32, 32), reply=(8, 8), shared=0), "warm")
    return await runner(workload, seed)


async def race(arguments: argparse.Namespace) -> None:
    checkpoint, run = open_checkpoint(arguments.model), time.time_ns()
    spec, workloads = checkpoint.spec, SHORT_WORKLOADS if arguments.short else WORKLOADS
    file_bits = (
        8 * sum(path.stat().st_size for path in checkpoint.weights.paths) / weight_count(spec)
    )
    bits = {"16 bits": 16, "file": round(file_bits, 1)}
    widths = list(dict.fromkeys(bits.get(name, 8) for name in arguments.own))
    runners: dict[str, Runner] = {}
    costs: Table = {}
    cpu_times: Table = {}
    async with AsyncExitStack() as held:
        for name in arguments.own:
            flags = [f"--model={arguments.model}", "--speculation=off", *OWN[name]]
            if "costs" in arguments.only:
                with serving([*flags, "--kv-cache-tokens=16"]) as server:
                    costs[name] = server.footprint()
            server = held.enter_context(serving(flags))
            stream = await held.enter_async_context(connected(server.gateway_url))
            if costs:
                costs[name] |= await interference(stream, min(4000, spec.context_length - 24), run)
            runners[name] = partial(served, stream)
            if arguments.overheads and not OWN[name]:
                stream = await held.enter_async_context(connected(server.url))
                runners["gRPC"] = partial(served, stream)
                for way in (name, "gRPC"):
                    runners[way] = metered(runners[way], server, cpu_times.setdefault(way, {}))
                runners["in process"] = partial(in_process, arguments.model)
        show("Nereid", costs, decimals=1)
        for name, _, url in (peer.partition("=") for peer in arguments.peers):
            runners[name] = partial(served, await held.enter_async_context(connected(url)))

        rates: Table = {}
        limits = Limits.measure(spec, widths)
        for title in filter(workloads.__contains__, arguments.only):
            workload, rounds = workloads[title].within(spec.context_length), []
            for index in range(arguments.long_rounds if workload.streams > 1 else arguments.rounds):
                # In turns, since a shared machine's speed drifts.
                seed = run, title, index
                rounds.append({n: await turn(r, workload, (seed, n)) for n, r in runners.items()})
            rates[title] = {name: statistics.median(r[name] for r in rounds) for name in runners}
            show(f"{title}: µs of CPU time a token", cpu_times)
            print(title, rates[title], file=sys.stderr, flush=True)
            rates[title] |= {f"limit, {n} bits": limits.rate(spec, workload, n) for n in widths}
    show("tokens a second", rates)
    machine = {"GB/s": (limits.streamed_bytes, 1e-9), "GOP/s": (limits.products, 2e-9)}
    show("machine", {k: {f"{n} bits": s * v[n] for n in v} for k, (v, s) in machine.items()})
    print(f"{2e-9 * limits.float_products:.0f} GFLOP/s in floats")
    if arguments.plot and rates:
        plot(rates, arguments.own).savefig(arguments.plot, metadata={"Software": None})


def show(title: str, table: Table, decimals: int = 0) -> None:
    if not table:
        return
    columns = list(next(iter(table.values())))
    lines = [[title, *columns], ["---", *["---:"] * len(columns)]]
    lines += [[name, *(f"{x:.{decimals}f}" for x in row.values())] for name, row in table.items()]
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n", flush=True)


def plot(rates: Table, own: list[str]) -> Figure:
    figure = Figure(figsize=(3 * len(rates), 3), layout="constrained")
    all_axes = figure.subplots(1, len(rates), sharey=True, squeeze=False)[0]
    for axes, (title, row) in zip(all_axes, rates.items(), strict=True):
        shown = {name: row[name] for name in row if name not in ("gRPC", "in process")}
        colours = ["C0" if n in own else "0.85" if n.startswith("limit") else "C1" for n in shown]
        labels = [f"Nereid, {name}" if name in own else name for name in shown]
        axes.bar_label(
            axes.barh(labels, list(shown.values()), color=colours), fmt="%.0f", padding=2
        )
        axes.set(title=title, xlabel="tokens a second", xlim=(0, 1.2 * max(shown.values())))
    all_axes[0].invert_yaxis()
    return figure


if __name__ == "__main__":
    asyncio.run(race(parse()))
