"""`nereid bench`: a closed loop of streams, with latency percentiles and throughput."""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from nereid.cli import flags
from nereid_client import AsyncClient, NereidError

# Common enough to be one token each in most vocabularies.
WORDS = ("red", "blue", "green", "old", "new", "small", "large", "river", "road", "tree", "stone")
PERCENTILES = (50, 90, 99)


@dataclass
class Timings:
    first_token: list[float] = field(default_factory=list)
    inter_token: list[float] = field(default_factory=list)
    request: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    output_tokens: int = 0
    errors: Counter[str] = field(default_factory=Counter)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_connection(parser)
    for flag, default, description in [
        ("--requests", 32, "Requests in all."),
        ("--concurrency", 8, "Streams at once."),
        ("--prompt-tokens", 128, "Random words in each prompt, about one token each."),
        ("--max-tokens", 128, "Tokens in each reply. EOS is ignored."),
    ]:
        text = description + " Default: %(default)s."
        parser.add_argument(flag, type=flags.at_least(1), default=default, metavar="N", help=text)
    parser.add_argument("--json", action="store_true", help="Print the results as JSON.")


def bench(arguments: argparse.Namespace) -> int:
    results = asyncio.run(_measure(arguments))
    print(json.dumps(results, indent=2) if arguments.json else _as_table(results))
    for message, count in results["errors"].items():
        print(f"nereid: {count} requests failed: {message}", file=sys.stderr)
    return int(bool(results["errors"]))


async def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    timings, numbers = Timings(), iter(range(arguments.requests))

    async def keep_streaming() -> None:
        for _ in numbers:
            try:
                await _time_request(client, arguments, timings)
            except NereidError as error:
                timings.errors[str(error)] += 1
            progress.update()

    async with AsyncClient(arguments.url) as client:
        # Connects before the clock starts, and fails once if there is no server.
        await client.generate("Hello", max_tokens=1, timeout=arguments.timeout)
        with tqdm(total=arguments.requests, unit="request", leave=False) as progress:
            started = time.perf_counter()
            await asyncio.gather(*(keep_streaming() for _ in range(arguments.concurrency)))
            seconds = time.perf_counter() - started
    return {
        "requests": len(timings.request),
        "concurrency": arguments.concurrency,
        "seconds": seconds,
        "prompt_tokens": timings.prompt_tokens,
        "output_tokens": timings.output_tokens,
        "output_tokens_per_second": timings.output_tokens / seconds,
        "first_token_ms": _percentiles(timings.first_token),
        "inter_token_ms": _percentiles(timings.inter_token),
        "request_ms": _percentiles(timings.request),
        "errors": dict(timings.errors),
    }


async def _time_request(client: AsyncClient, arguments: argparse.Namespace, into: Timings) -> None:
    # New in every run, or a second run would measure the prefix cache.
    prompt = "".join(" " + word for word in random.choices(WORDS, k=arguments.prompt_tokens))
    started = previous = time.perf_counter()
    async for part in client.stream(
        prompt,
        max_tokens=arguments.max_tokens,
        temperature=0,
        ignore_eos=True,
        timeout=arguments.timeout,
    ):
        now, count = time.perf_counter(), len(part.token_ids)
        if previous == started:
            into.first_token.append(now - started)
            into.prompt_tokens += part.prompt_tokens
        else:
            # Tokens that share a response share the wait for it.
            into.inter_token += [(now - previous) / count] * count
        into.output_tokens += count
        previous = now
    into.request.append(previous - started)


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    return (
        {f"p{p}": 1000 * float(np.percentile(seconds, p)) for p in PERCENTILES} if seconds else None
    )


def _as_table(results: dict[str, Any]) -> str:
    lines = [
        "{requests} requests, {concurrency} at once: {output_tokens} tokens in {seconds:.1f} s, "
        "{output_tokens_per_second:.1f} tokens/s".format(**results),
        f"{'ms':14}" + "".join(f"{f'p{p}':>10}" for p in PERCENTILES),
    ]
    for name in ("first_token", "inter_token", "request"):
        if values := results[f"{name}_ms"]:
            cells = "".join(f"{value:10.1f}" for value in values.values())
            lines.append(f"{name.replace('_', ' '):14}{cells}")
    return "\n".join(lines)
