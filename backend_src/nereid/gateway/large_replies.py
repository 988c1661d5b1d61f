"""Builds large replies on a thread, so that the event loop goes on serving everyone else."""

import asyncio
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from nereid_client import Completion

T = TypeVar("T")

LARGE_VALUES = 4096  # this many numbers take some milliseconds to format
# The loop waits this long for the GIL after every system call, and the usual 5 ms add up.
SWITCH_SECONDS = 0.0002
_THREAD = ThreadPoolExecutor(1)  # a second would only take more of the GIL from the loop


def count_log_probs(replies: Iterable[Completion]) -> int:
    return sum(
        len(each.log_probs or each.top_log_probs)
        + len(each.prompt_log_probs)
        + sum(map(len, each.top_log_probs + each.prompt_top_log_probs))
        for each in replies
    )


async def build(values: int, work: Callable[[], T]) -> T:
    """Runs `work`, whose result holds about `values` numbers, on the thread if they are many."""
    if values <= LARGE_VALUES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_THREAD, _yielding, work)


def _yielding(work: Callable[[], T]) -> T:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        return work()
    finally:
        sys.setswitchinterval(usual)
