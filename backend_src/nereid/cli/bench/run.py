"""The command: its flags, and a sweep over the levels of load."""

import argparse
import asyncio
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nereid.cli import extras, flags
from nereid.cli.bench import report
from nereid.cli.bench.load import LoadLevel
from nereid.cli.bench.targets import open_target
from nereid.errors import NereidError

MIN_REQUESTS = 32
REQUESTS_PER_STREAM = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_connection(parser, "Or the http(s):// address of an OpenAI-compatible server.")
    add, count = parser.add_argument, flags.at_least(1)
    load = parser.add_mutually_exclusive_group().add_argument
    about = "Streams at once. A list, such as 1,4,16, is swept. Default: 8."
    load("--concurrency", type=_list_of(count), default=[8], metavar="N,...", help=about)
    about = "Requests a second, arriving at random whether or not earlier ones have ended."
    load("--rate", type=_list_of(flags.positive), metavar="R,...", help=about)
    about = f"At each level. Default: {MIN_REQUESTS}, or {REQUESTS_PER_STREAM} a stream if more."
    add("--requests", type=count, metavar="N", help=about)
    about = "Random words in each prompt, about one token each. Default: %(default)s."
    add("--prompt-tokens", type=count, default=128, metavar="N", help=about)
    about = "Tokens in each reply. EOS is ignored. Default: %(default)s."
    add("--max-tokens", type=count, default=128, metavar="N", help=about)
    add("--model", help="Of an OpenAI-compatible server. Default: the first that it lists.")
    add("--json", action="store_true", help="Print a line of JSON for each level, not a table.")
    add("--output", type=Path, metavar="FILE", help="Also write the levels as a JSON list.")
    add("--plot", type=Path, metavar="FILE", help="Draw latency against throughput.")


def bench(arguments: argparse.Namespace) -> int:
    _check_files(arguments)
    load = "rate" if arguments.rate else "concurrency"
    levels: list[dict[str, Any]] = []
    try:
        asyncio.run(_sweep(arguments, load, levels))
    finally:  # a sweep that is interrupted keeps the levels that it finished
        if levels:
            _save(arguments, load, levels)
    return int(any(level["failed"] for level in levels))


async def _sweep(arguments: argparse.Namespace, load: str, levels: list[dict[str, Any]]) -> None:
    async with open_target(arguments) as stream:
        # Connects before the clock starts, and fails once if there is no server.
        await stream("Hello", 1, lambda: None)
        if not arguments.json:
            print(report.table_header(load), flush=True)
        for value in getattr(arguments, load):
            streams = 0 if arguments.rate else value
            requests = arguments.requests or max(MIN_REQUESTS, REQUESTS_PER_STREAM * streams)
            with tqdm(desc=f"{load} {value:g}", total=requests, unit="request", leave=False) as bar:
                level = LoadLevel(stream, arguments.prompt_tokens, arguments.max_tokens, bar.update)
                measure = level.open_loop if arguments.rate else level.closed_loop
                levels.append(found := await measure(requests, value))
            print(
                json.dumps(found) if arguments.json else report.table_row(load, found), flush=True
            )
            for message, count in found["errors"].items():
                print(f"nereid: {count} requests failed: {message}", file=sys.stderr)


def _check_files(arguments: argparse.Namespace) -> None:
    """Refuses a bad --output or --plot before the sweep, so that no long run is lost."""
    if arguments.plot and arguments.plot.suffix.lower() not in report.CHART_FORMATS:
        raise NereidError(f"--plot: the name must end in one of {', '.join(report.CHART_FORMATS)}")
    if arguments.plot:
        extras.require("plot", "matplotlib")
    for path in filter(None, (arguments.output, arguments.plot)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise NereidError(f"cannot write to {path}")


def _save(arguments: argparse.Namespace, load: str, levels: list[dict[str, Any]]) -> None:
    title = f"{arguments.url}: {arguments.prompt_tokens} tokens in, {arguments.max_tokens} out"
    try:
        if arguments.output:
            arguments.output.write_text(json.dumps(levels, indent=2) + "\n")
        if arguments.plot:
            report.chart(load, levels, title).savefig(arguments.plot)
    except OSError as cause:
        raise NereidError(f"cannot save the results: {cause}") from None


def _list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def numbers(text: str) -> list[Any]:
        return [parse(item) for item in text.split(",")]

    return numbers
