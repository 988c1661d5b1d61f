"""Holds a burst of requests in the gateway, where an urgent one can pass the others.

Triton takes requests in order, at some hundreds a second on a small host, and acknowledges none.
The answer to a probe shows that it has taken those that were sent before.
"""

import asyncio
import bisect
import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress

# The requests that are let through for each probe. The next probe overtakes them, which keeps
# Triton busy, so twice as many may be on their way.
WINDOW = 64


class SendWindow:
    def __init__(self, probe: Callable[[], Awaitable[None]]) -> None:
        self._probe = probe
        self._unconfirmed = 0
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []  # sorted
        self._arrivals = itertools.count()
        self._probing: asyncio.Task[None] | None = None

    async def wait_for_turn(self, priority: int) -> None:
        turn = asyncio.get_running_loop().create_future()
        place = priority, next(self._arrivals), turn
        bisect.insort(self._waiting, place)
        self._let_through()
        if self._unconfirmed >= WINDOW // 2 and (not self._probing or self._probing.done()):
            self._probing = asyncio.create_task(self._confirm())
        try:
            await turn
        except asyncio.CancelledError:
            index = bisect.bisect_left(self._waiting, place)
            if self._waiting[index : index + 1] == [place]:
                del self._waiting[index]
            raise

    def _let_through(self) -> None:
        while self._waiting and self._unconfirmed < WINDOW:
            *_, turn = self._waiting.pop(0)
            if not turn.cancelled():
                turn.set_result(None)
                self._unconfirmed += 1

    async def _confirm(self) -> None:
        """Probes from half a window on, so that steady traffic never waits."""
        while (sent := self._unconfirmed) >= WINDOW // 2:
            with suppress(Exception):  # each request hears of the cause from its own call
                await self._probe()
            self._unconfirmed -= sent
            self._let_through()
