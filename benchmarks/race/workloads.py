"""What the servers are asked to do."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass, replace

import numpy as np

from nereid import LLM
from nereid.cli.bench.load import WORDS
from nereid.cli.bench.targets import Stream

Requests = list[tuple[str, int]]


def text(tokens: int, seed: object) -> str:
    return " " + " ".join(random.Random(repr(seed)).choices(WORDS, k=tokens))


@dataclass(frozen=True)
class Workload:
    streams: int
    requests: int
    prompt: tuple[int, int]  # the least and the most tokens
    reply: tuple[int, int]
    shared: int = 0  # further tokens, with which every prompt starts

    def within(self, context: int) -> "Workload":
        """The workload with its prompts shortened to fit a context of that length."""
        room = context - self.reply[1] - 8
        prompt = min(self.prompt[0], room), min(self.prompt[1], room)
        return replace(self, prompt=prompt, shared=min(self.shared, room - prompt[1]))

    def shapes(self) -> list[tuple[int, int]]:
        """The lengths of each request's prompt and reply, which are the same in every round."""
        pick = random.Random(0).randint
        return [(pick(*self.prompt), pick(*self.reply)) for _ in range(self.requests)]

    def counted(self) -> int:
        """The tokens that a rate counts: the replies', or the prompts' in a test of prefill."""
        return sum(own if self.reply == (1, 1) else made for own, made in self.shapes())

    def requests_for(self, seed: object) -> Requests:
        start = text(self.shared, seed) if self.shared else ""
        shapes = enumerate(self.shapes())
        return [(start + text(own, (seed, index)), made) for index, (own, made) in shapes]

    async def rate(self, stream: Stream, seed: object) -> float:
        left, started = iter(self.requests_for(seed)), time.perf_counter()

        async def keep_asking() -> None:
            for prompt, tokens in left:
                if (made := (await stream(prompt, tokens, lambda: None)).output_tokens) != tokens:
                    raise SystemExit(f"a server made {made} tokens, not {tokens}")

        await asyncio.gather(*(keep_asking() for _ in range(self.streams)))
        return self.counted() / (time.perf_counter() - started)

    def rate_in_process(self, llm: LLM, seed: object) -> float:
        """All are queued at once, so the engine's batch size stands in for `streams`."""
        requests = [(prompt, {"max_tokens": made}) for prompt, made in self.requests_for(seed)]
        started = time.perf_counter()
        llm.generate_many(requests, temperature=0, ignore_eos=True)
        return self.counted() / (time.perf_counter() - started)


WORKLOADS = {
    "single": Workload(1, 1, (32, 32), (256, 256)),
    "batch": Workload(32, 64, (32, 224), (64, 192)),
    "prefill": Workload(1, 1, (2048, 2048), (1, 1)),
    "shared": Workload(16, 32, (32, 32), (32, 32), shared=1024),
}
# The same shapes with fewer tokens, for a model of a billion weights or more.
SHORT_WORKLOADS = {
    "single": Workload(1, 1, (8, 8), (48, 48)),
    "batch": Workload(16, 16, (8, 40), (16, 48)),
    "prefill": Workload(1, 1, (512, 512), (1, 1)),
    "shared": Workload(16, 16, (16, 16), (16, 16), shared=512),
}


async def interference(stream: Stream, tokens: int, seed: object) -> dict[str, float]:
    """A long prompt arrives while 16 streams run. Gaps are between a stream's responses."""

    async def prefill(name: str) -> tuple[float, float]:
        started = time.perf_counter()
        await stream(text(tokens, (seed, name)), 1, lambda: None)
        return started, time.perf_counter()

    def gaps_ms(start: float, end: float) -> list[float]:
        pairs = (pair for own in arrivals for pair in itertools.pairwise(own))
        return [1000 * (later - earlier) for earlier, later in pairs if start < later <= end]

    async def run(index: int) -> None:
        own = arrivals[index]
        await stream(text(32, (seed, index)), tokens // 2, lambda: own.append(time.perf_counter()))

    alone = await prefill("alone")
    arrivals: list[list[float]] = [[] for _ in range(16)]
    running = [asyncio.create_task(run(index)) for index in range(16)]
    while not all(arrivals):
        await asyncio.sleep(0.1)
    await asyncio.sleep(5)
    beside = await prefill("beside")
    await asyncio.sleep(5)
    for task in running:
        task.cancel()
    await asyncio.wait(running)
    # Before and after, because the streams' own contexts grow meanwhile.
    usual = gaps_ms(beside[0] - 4.5, beside[0]) + gaps_ms(beside[1] + 0.5, beside[1] + 5)
    return {
        "usual median gap, ms": float(np.median(usual)),
        "usual p99 gap, ms": float(np.percentile(usual, 99)),
        "p99 gap meanwhile, ms": float(np.percentile(gaps_ms(*beside), 99)),
        "prompt alone, s": alone[1] - alone[0],
        "prompt beside them, s": beside[1] - beside[0],
    }
