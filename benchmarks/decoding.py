"""Times ways of decoding against plain greedy on a running server, in alternating rounds.

    python benchmarks/decoding.py auto ngram --prompts FILE
    python benchmarks/decoding.py auto sampled --streams 32

A way is a drafter's name, or `sampled`. Each line of FILE is {"kind": ..., "prompt": ...}, sent as
a user's message. Without a file the prompts are random words, and the replies ignore EOS.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from nereid.cli.bench.load import WORDS
from nereid_client import AsyncClient, Prompt

SAMPLED = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}


async def run(url: str, prompts: list[Prompt], streams: int, **options: Any) -> tuple[float, float]:
    """Tokens a second, and tokens a step."""
    waiting, totals = iter(prompts), {"tokens": 0, "steps": 0}

    async def keep_streaming() -> None:
        for prompt in waiting:
            async for part in client.stream(prompt, return_details=True, timeout=600, **options):
                totals["tokens"] += len(part.token_ids)
                totals["steps"] += part.details.num_steps if part.details else 0

    async with AsyncClient(url) as client:
        started = time.perf_counter()
        await asyncio.gather(*(keep_streaming() for _ in range(streams)))
        seconds = time.perf_counter() - started
    return totals["tokens"] / seconds, totals["tokens"] / totals["steps"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ways", nargs="+")
    parser.add_argument("--url", default="127.0.0.1:8001")
    parser.add_argument("--prompts", type=Path)
    for flag, default in [("--streams", 1), ("--rounds", 3), ("--max-tokens", 128)]:
        parser.add_argument(flag, type=int, default=default)
    arguments = parser.parse_args()

    kinds: dict[str, list[Prompt]] = defaultdict(list)
    if arguments.prompts:
        lines = arguments.prompts.read_text(encoding="utf-8-sig").splitlines()
        for row in map(json.loads, filter(str.strip, lines)):
            kinds[row["kind"]].append([{"role": "user", "content": row["prompt"]}])
    else:
        kinds["random"] = [" ".join(random.choices(WORDS, k=32)) for _ in range(arguments.streams)]
    ways = ["off", *arguments.ways]
    shared = {"temperature": 0, "speculation": "off", "ignore_eos": not arguments.prompts}
    for kind, prompts in kinds.items():
        prompts *= -(-arguments.streams // len(prompts))
        # Every way then finds the prompts in the prefix cache.
        asyncio.run(run(arguments.url, prompts, arguments.streams, max_tokens=1))
        results = defaultdict(list)
        for number in range(arguments.rounds):
            for way in ways[:: -1 if number % 2 else 1]:
                options = shared | (SAMPLED if way == "sampled" else {"speculation": way})
                options["max_tokens"] = arguments.max_tokens
                results[way].append(
                    asyncio.run(run(arguments.url, prompts, arguments.streams, **options))
                )
        rates = {way: statistics.median(rate for rate, _ in results[way]) for way in ways}
        for way, rate in rates.items():
            a_step = statistics.median(count for _, count in results[way])
            print(
                f"{kind:8} {way:10} {rate:6.1f} tokens/s {rate / rates['off']:5.2f}x "
                f"{a_step:5.2f} tokens a step",
                flush=True,
            )


if __name__ == "__main__":
    main()
