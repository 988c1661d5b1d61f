"""Puts one level of load on a server, and times each request."""

import asyncio
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nereid.cli.bench.targets import Stream, TokenCounts
from nereid_client import NereidError

# Common enough to be one token each in most vocabularies.
WORDS = ("red", "blue", "green", "old", "new", "small", "large", "river", "road", "tree", "stone")
PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Timing:
    usage: TokenCounts
    responses: list[float]  # seconds from when the request was due


class LoadLevel:
    """Runs and measures requests at one concurrency or arrival rate."""

    def __init__(
        self, stream: Stream, prompt_tokens: int, max_tokens: int, on_end: Callable[[], object]
    ) -> None:
        self._stream, self._on_end = stream, on_end
        self._prompt_tokens, self._max_tokens = prompt_tokens, max_tokens
        self._timings: list[Timing] = []
        self._errors: Counter[str] = Counter()
        self._started = time.perf_counter()

    async def closed_loop(self, requests: int, concurrency: int) -> dict[str, Any]:
        """Each stream sends its next request when its last has ended."""
        numbers = iter(range(requests))

        async def keep_streaming() -> None:
            for _ in numbers:
                await self._request(time.perf_counter())

        await asyncio.gather(*(keep_streaming() for _ in range(concurrency)))
        return {"concurrency": concurrency} | self._summary()

    async def open_loop(self, requests: int, rate: float) -> dict[str, Any]:
        """Requests arrive as a Poisson process, whether or not the server keeps up."""
        arrivals, due = random.Random(0), self._started  # the same in every run, so runs compare
        async with asyncio.TaskGroup() as running:
            for _ in range(requests):
                await asyncio.sleep(due - time.perf_counter())
                # Timed from when it was due, so that a late start cannot hide a wait.
                running.create_task(self._request(due))
                due += arrivals.expovariate(rate)
        return {"rate": rate} | self._summary()

    async def _request(self, due: float) -> None:
        # The prompts are new in every run, or a second run would measure the prefix cache.
        prompt = "".join(" " + word for word in random.choices(WORDS, k=self._prompt_tokens))
        responses: list[float] = []
        try:
            usage = await self._stream(
                prompt, self._max_tokens, lambda: responses.append(time.perf_counter() - due)
            )
        except NereidError as error:
            self._errors[str(error)] += 1
        else:
            self._timings.append(Timing(usage, responses or [time.perf_counter() - due]))
        self._on_end()

    def _summary(self) -> dict[str, Any]:
        seconds, timings = time.perf_counter() - self._started, self._timings
        output_tokens = sum(timing.usage.output_tokens for timing in timings)
        # A request's mean, since a response may hold several tokens and OpenAI's does not say.
        inter_token = [
            (timing.responses[-1] - timing.responses[0]) / (timing.usage.output_tokens - 1)
            for timing in timings
            if timing.responses[1:] and timing.usage.output_tokens > 1
        ]
        gaps = [b - a for timing in timings for a, b in itertools.pairwise(timing.responses)]
        return {
            "requests": len(timings),
            "failed": self._errors.total(),
            "seconds": seconds,
            "prompt_tokens": sum(timing.usage.prompt_tokens for timing in timings),
            "output_tokens": output_tokens,
            "requests_per_second": len(timings) / seconds,
            "output_tokens_per_second": output_tokens / seconds,
            "first_token_ms": _percentiles([timing.responses[0] for timing in timings]),
            "inter_token_ms": _percentiles(inter_token),
            "response_gap_ms": _percentiles(gaps),
            "request_ms": _percentiles([timing.responses[-1] for timing in timings]),
            "errors": dict(self._errors),
        }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    return (
        {f"p{p}": 1000 * float(np.percentile(seconds, p)) for p in PERCENTILES} if seconds else None
    )
