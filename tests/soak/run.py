"""Sends the traffic in stages, kills three parts, brings heavy neighbours, and keeps the books.

It passes if every request ends once, with transformers' text or a clear error; a valid one fails
only between a kill and readiness; nothing else restarts; and nothing is left at rest. Over its last
third Nereid's processes may grow by 8 MiB, Triton by 8, and shared memory by 2.
"""

import asyncio
import math
import random
import time
from collections import Counter

import aiohttp
from tqdm import tqdm

from nereid_client import AsyncClient
from soak.neighbours import neighbours_of
from soak.shared_memory import can_mount, full_shm, regions_of, serving_apart
from soak.traffic import OUTAGES, Traffic
from soak.truth import Truth
from support.server import is_alive

CLIENTS = 32
VICTIMS = {
    "engine": "engine_process",
    "stub": "/generator/1/model.py",
    "server": "bin/tritonserver",
}
RECOVERY_SECONDS = 180
REQUESTS_PER_HEAVY_ROUND = 20_000
# Over the last third of the run. A restarted process grows at first, so the kills come early.
MOST_GROWTH = {
    "memory_mib": 8,
    "triton_memory_mib": 8,
    "shared_memory_mib": 2,
    "descriptors": 2 * CLIENTS,
}
# The pool is small, so that requests are preempted and cached pages evicted.
FLAGS = ["--kv-cache-tokens=3072", "--dtype=float32", "--threads=1", "--log-requests=off"]


def soak(folder, requests, seed=0, seconds=1800):
    """Gives the figures, and a line for each problem."""
    truth = Truth(folder / "model")
    with serving_apart(folder, folder / "model", *FLAGS) as server:
        run = Run(server, truth, requests, seed, seconds)
        asyncio.run(run.all_stages())
        files = [*server.shared_memory(), server.private_folder()]
        server.process.terminate()
        run.require(server.process.wait(60) == 0, "the server did not stop cleanly")
        run.require(not server.processes(), f"processes are left: {server.processes()}")
        run.require(not any(file.exists() for file in files), "files are left")
    restarts = [line for line in server.log.splitlines() if "; restarting" in line]
    run.require(len(restarts) == len(VICTIMS), f"not one restart for each kill: {restarts}")
    run.require("Traceback" not in server.log, "the server's log has a traceback")
    return run.figures, run.problems


class Run:
    def __init__(self, server, truth, requests, seed, seconds):
        self._server, self._truth, self._requests = server, truth, requests
        self._choices, self._deadline = random.Random(seed), time.monotonic() + seconds
        self._progress = tqdm(total=requests, unit="request", mininterval=2)
        self._down_until = -math.inf  # the end of the latest kill's window
        self._uncounted = 0  # answered beside the neighbours, or a short run would end there
        self._sent, self._right, self._outages = 0, Counter(), Counter()
        self.figures, self.problems = {"recovery_seconds": {}, "neighbours": Counter()}, []

    def require(self, condition, problem):
        if not condition:
            self.problems.append(problem)

    async def all_stages(self):
        began = time.monotonic()
        async with AsyncClient(self._server.url) as client, aiohttp.ClientSession() as session:
            self._client = client
            self._traffic = Traffic(self._server, self._truth, client, session, self._choices)
            for index, victim in enumerate(VICTIMS):
                await self._stage((index + 1) / 12)
                await self._stage(0, asyncio.create_task(self._kill(victim)))
            for done in range(rounds := 1 + self._requests // REQUESTS_PER_HEAVY_ROUND):
                await self._stage(1 / 4 + done / rounds / 3)
                earlier = self._right.total()
                await self._stage(0, asyncio.create_task(self._bring_neighbours(not done)))
                self._uncounted += self._right.total() - earlier
            await self._stage(2 / 3)
            before = await asyncio.to_thread(self._usage_at_rest)
            await self._stage(1)
            after = await asyncio.to_thread(self._usage_at_rest)
        self._progress.close()
        self.require(self._right.total() >= self._requests, "the run was cut short")
        for name, most in MOST_GROWTH.items():
            self.figures[name] = [before[name], after[name]]
            self.require(after[name] - before[name] <= most, f"{name} grew: {self.figures[name]}")
        self.figures |= {
            "seconds": round(time.monotonic() - began),
            "sent": self._sent,
            "right": self._right.total(),
            "failed_by_a_kill": self._outages.total(),
            "right_by_kind": dict(sorted(self._right.items())),
            "preemptions_since_the_last_kill": self._server.metric("preemptions_total"),
        }

    async def _stage(self, share, event=None):
        """Until that share of the run has been answered, and the event is over."""

        async def keep_asking():
            goal = share * self._requests + self._uncounted
            while self._right.total() < goal or (event and not event.done()):
                if len(self.problems) > 100 or time.monotonic() > self._deadline:
                    return
                await self._ask(self._traffic.choose())

        await asyncio.gather(*(keep_asking() for _ in range(CLIENTS)), *filter(None, [event]))

    async def _ask(self, kind):
        began, name = time.monotonic(), kind.__name__
        self._sent += 1
        try:
            await kind()
        except OUTAGES as error:
            self._outages[name] += 1
            self.require(began < self._down_until, f"{name} failed with no kill: {error!r}")
            self.require(str(error), f"{name} failed and gave no reason")
            await asyncio.sleep(1)
        except Exception as error:
            self.problems.append(f"{name}: {error!r}")
        else:
            self._right[name] += 1
            self._progress.update(self._progress.n < self._requests)

    async def _kill(self, victim):
        """The window ends when the server says it is ready, so that is held to be true."""
        await asyncio.sleep(0.5)
        (process,) = self._server.processes(VICTIMS[victim])
        began, self._down_until = time.monotonic(), math.inf
        process.kill()
        async with asyncio.timeout(RECOVERY_SECONDS):
            for wanted in (False, True):
                while await self._client.is_ready(30) != wanted:
                    await asyncio.sleep(0.1)
        # The gateway's own connection to Triton is retried every tenth of a second.
        self._down_until = time.monotonic() + 0.5
        self.figures["recovery_seconds"][victim] = round(time.monotonic() - began, 1)
        self.require(not is_alive(process), f"the {victim} was not killed")

    async def _bring_neighbours(self, is_first):
        """One kind after another. No other request may fail, or get another reply."""
        async with neighbours_of(self._server) as neighbours:
            # Later the regions have grown, and these replies might find room in them.
            if is_first and can_mount():
                with full_shm(self._server):
                    await self._beside(neighbours.replies_that_find_no_shared_memory)
            await self._beside(neighbours.oversized_reply)
            await self._beside(neighbours.large_reply, tokens=500)
            await self._beside(neighbours.costly_guides)
            await self._beside(neighbours.large_guides, count=3)
            await self._beside(neighbours.huge_prompts, count=3)
            await self._beside(neighbours.many_streams, count=100, max_tokens=40)
            await self._beside(neighbours.long_list)
            await self._beside(neighbours.long_list_of_beams)

    async def _beside(self, kind, **sizes):
        try:
            async with kind(**sizes):
                await asyncio.sleep(1)
        except Exception as error:
            self.problems.append(f"{kind.__name__}: {error!r}")
        self.figures["neighbours"][kind.__name__] += 1

    def _usage_at_rest(self):
        server, deadline = self._server, time.monotonic() + 15
        gauges = ("requests_running", "requests_waiting", "kv_pages_used", "conversations_open")
        gauges += ("guide_bytes",)
        while any((left := {name: server.metric(name) for name in gauges}).values()):
            if time.monotonic() > deadline:
                self.problems.append(f"left with no client: {left}")
                break
            time.sleep(0.1)
        processes, regions = server.processes(), regions_of(server)
        triton = server.processes(VICTIMS["server"])
        return {
            "memory_mib": _private_mib({*processes} - {*triton}),
            "triton_memory_mib": _private_mib(triton),
            "shared_memory_mib": round(sum(each.stat().st_size for each in regions) / 2**20, 1),
            "descriptors": sum(each.num_fds() for each in processes),
        }


def _private_mib(processes):
    """Without mapped files, which the kernel may drop at any time and so hide a leak."""
    usages = [process.memory_info() for process in processes]
    return round(sum(usage.rss - usage.shared for usage in usages) / 2**20, 1)
