"""The scheduler's queue. No operation's cost grows with its length."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar


class Waiter(Protocol):
    priority: int
    paused: bool

    @property
    def is_new(self) -> bool: ...


W = TypeVar("W", bound=Waiter)
Rank = tuple[int, bool]


class Waiting(Generic[W]):
    """By priority, then those that have run before, then by arrival."""

    def __init__(self) -> None:
        self._lines: dict[Rank, OrderedDict[W, None]] = {}
        self._ranks: list[Rank] = []  # of the lines, in order

    def __contains__(self, waiter: W) -> bool:
        return waiter in self._lines.get(_rank(waiter), ())

    def __iter__(self) -> Iterator[W]:
        return (waiter for rank in self._ranks for waiter in self._lines[rank])

    @property
    def has_begun_any(self) -> bool:
        return not all(is_new for _, is_new in self._ranks)

    def outranks(self, priority: int) -> bool:
        return bool(self._ranks) and self._ranks[0][0] < priority

    def add(self, waiter: W, first: bool = False) -> None:
        if (rank := _rank(waiter)) not in self._lines:
            self._lines[rank] = OrderedDict()
            insort(self._ranks, rank)
        self._lines[rank][waiter] = None
        self._lines[rank].move_to_end(waiter, last=not first)

    def remove(self, waiter: W) -> None:
        line = self._lines[rank := _rank(waiter)]
        del line[waiter]
        if not line:
            del self._lines[rank]
            self._ranks.remove(rank)

    def first_ready(self, may_be_new: bool) -> W | None:
        lines = (self._lines[rank] for rank in self._ranks if may_be_new or not rank[1])
        return next((waiter for line in lines for waiter in line if not waiter.paused), None)

    def last_new(self) -> W | None:
        lines = (self._lines[rank] for rank in reversed(self._ranks) if rank[1])
        return next((next(reversed(line)) for line in lines), None)


def _rank(waiter: Waiter) -> Rank:
    return waiter.priority, waiter.is_new
