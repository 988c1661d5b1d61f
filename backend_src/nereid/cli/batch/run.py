"""Sends the rows, many at once, and records their outcomes in order."""

import argparse
import asyncio
import itertools
import random
import sys
import time
from collections import deque
from contextlib import nullcontext
from typing import Any

from tqdm import tqdm

import nereid_client
from nereid.cli import flags
from nereid.cli.batch.results import ResultsFile, RowOutcome, failure, open_results, success
from nereid.cli.batch.rows import KEYS, OPTION_NAMES, PromptFile, PromptRow, checked_options
from nereid.errors import InvalidRequest, NereidError
from nereid_client import AsyncClient, DeadlineExceeded, Overloaded, Unauthorized, Unavailable

BATCH_ONLY = ("output", "input_format", "encoding", "concurrency", "retry_seconds")
CONCURRENCY = 32
RETRY_SECONDS = 120
# Replies that end behind a long one wait in memory. This bounds them, and what a kill loses.
ROWS_AHEAD_PER_STREAM = 16
MAX_NOTICES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("with --input").add_argument
    add("--output", metavar="FILE", help="For the results. If it has some, the batch resumes.")
    add("--input-format", choices=["jsonl", "text"], help="Default: by the name and first line.")
    add("--encoding", metavar="NAME", help="Of the input. Default: UTF-8.")
    about = f"Rows at once. Default: {CONCURRENCY}."
    add("--concurrency", type=flags.at_least(1), metavar="N", help=about)
    about = f"How long to wait for a server that is full or down. Default: {RETRY_SECONDS}."
    add("--retry-seconds", type=flags.positive, metavar="SECONDS", help=about)


def run_batch(arguments: argparse.Namespace) -> int:
    settings = flags.given(arguments, OPTION_NAMES)
    checked_options(settings)  # so that a bad flag is one error, not one for each row
    settings |= {name: value for name in ("system", "raw") if (value := getattr(arguments, name))}
    prompts = PromptFile(arguments)
    with open_results(arguments.output, prompts, settings) as results:
        if results.done:
            _warn(f"{arguments.output} already has {results.done} of {len(prompts)} rows")
        if results.done < len(prompts):
            asyncio.run(BatchRunner(arguments, settings, prompts, results).run())
    if results.failed:
        _warn(f"{results.failed} of {len(prompts)} rows failed")
    return int(results.failed > 0)


class BatchRunner:
    def __init__(
        self,
        arguments: argparse.Namespace,
        settings: dict[str, Any],
        prompts: PromptFile,
        results: ResultsFile,
    ) -> None:
        self._arguments, self._settings = arguments, settings
        self._prompts, self._results = prompts, results
        self._concurrency = arguments.concurrency or CONCURRENCY
        self._streams = asyncio.Semaphore(self._concurrency)
        self._noticed: set[str] = set()
        self._served_at = 0.0

    async def run(self) -> None:
        async with AsyncClient(**flags.connection(self._arguments)) as self._client:
            # A wrong address or key should fail at once, and not as the fault of each row.
            card = await self._client.describe(self._arguments.timeout)
            self._results.use_model(card.name)
            total, done = len(self._prompts), self._results.done
            with tqdm(total=total, initial=done, unit="row", mininterval=1) as self._progress:
                await self._run_in_order()

    async def _run_in_order(self) -> None:
        rows = itertools.islice(self._prompts, self._results.done, None)
        ahead: deque[tuple[PromptRow, asyncio.Task[RowOutcome]]] = deque()
        try:
            while True:
                room = self._concurrency * ROWS_AHEAD_PER_STREAM - len(ahead)
                for row in itertools.islice(rows, room):
                    ahead.append((row, asyncio.create_task(self._outcome(row))))
                if not ahead:
                    return
                row, task = ahead.popleft()
                self._record(row, await task)
        finally:
            for _, task in ahead:
                task.cancel()
            await asyncio.gather(*(task for _, task in ahead), return_exceptions=True)

    async def _outcome(self, row: PromptRow) -> RowOutcome:
        try:
            prompt, options = row.request(self._settings)
            async with self._streams:
                return success(await self._generate(prompt, options))
        except (InvalidRequest, nereid_client.InvalidRequest) as error:
            return failure(row, "invalid_request", str(error))
        except DeadlineExceeded as error:
            return failure(row, "deadline_exceeded", str(error))
        except (Overloaded, Unavailable, Unauthorized) as error:  # no fault of the row's
            advice = "; run the same command to resume" if self._arguments.output else ""
            raise NereidError(f"stopped at line {row.line}: {error}{advice}") from None
        except nereid_client.NereidError as error:
            return failure(row, "internal", str(error))

    async def _generate(self, prompt: Any, options: Any) -> nereid_client.Completion:
        patience, pause = self._arguments.retry_seconds or RETRY_SECONDS, 0.1
        refused_at = None
        while True:
            try:
                reply = await self._client.generate(
                    prompt, timeout=self._arguments.timeout, **options
                )
            except (Overloaded, Unavailable):
                refused_at = refused_at or time.monotonic()
                # While other rows are served, this one is only waiting its turn.
                if time.monotonic() > max(refused_at, self._served_at) + patience:
                    raise
                await asyncio.sleep(random.uniform(0, pause := min(2 * pause, 4)))
            else:
                self._served_at = time.monotonic()
                return reply

    def _record(self, row: PromptRow, outcome: RowOutcome) -> None:
        where = f"{self._prompts.name}, line {row.line}"
        unused = [] if row.fault else sorted(row.values.keys() - KEYS - self._noticed)
        for key in unused[: MAX_NOTICES - len(self._noticed)]:
            self._noticed.add(key)
            _warn(f"{where}: {key!r:.60} is not an option, and is only copied to the output")
        if "error" in outcome:
            _warn(f"{where}: {outcome['error']['message']}")
        with tqdm.external_write_mode() if sys.stdout.isatty() else nullcontext():
            self._results.add(row, outcome)
        self._progress.update()


def _warn(message: str) -> None:
    # A message may quote the file, and a terminal would obey its escape sequences.
    shown = "".join(letter if letter.isprintable() else " " for letter in message)
    tqdm.write(f"nereid: {shown}", file=sys.stderr)
