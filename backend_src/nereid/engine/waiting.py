"""The scheduler's queue. No operation's cost grows with its length."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Container, Iterator
from typing import Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary


class Waiter(Protocol):
    priority: int
    paused: bool

    @property
    def is_new(self) -> bool: ...


W = TypeVar("W", bound=Waiter)
Rank = tuple[int, bool]


class WaitingQueue(Generic[W]):
    """Orders sequences by priority, then preempted ones before new ones, then by arrival.

    A group, such as the prompts of one list, has a single place in line, and goes to the back
    whenever its first member leaves the queue.
    """

    def __init__(self) -> None:
        self.groups: WeakKeyDictionary[W, str] = WeakKeyDictionary()  # set before `add`
        self._lines: dict[Rank, OrderedDict[W | str, OrderedDict[W, None]]] = {}
        self._ranks: list[Rank] = []  # of the lines, in order

    def __contains__(self, waiter: W) -> bool:
        line = self._lines.get(_rank(waiter))
        return line is not None and waiter in line.get(self._place(waiter), ())

    def __iter__(self) -> Iterator[W]:
        return (x for rank in self._ranks for place in self._lines[rank].values() for x in place)

    def __bool__(self) -> bool:
        return bool(self._ranks)

    @property
    def has_begun_any(self) -> bool:
        return not all(is_new for _, is_new in self._ranks)

    def outranks(self, priority: int) -> bool:
        """Whether any waiting sequence is more urgent than this priority."""
        return bool(self._ranks) and self._ranks[0][0] < priority

    def add(self, waiter: W, first: bool = False) -> None:
        if (rank := _rank(waiter)) not in self._lines:
            self._lines[rank] = OrderedDict()
            insort(self._ranks, rank)
        line, key = self._lines[rank], self._place(waiter)
        line.setdefault(key, OrderedDict())[waiter] = None
        if first:
            line.move_to_end(key, last=False)
            line[key].move_to_end(waiter, last=False)

    def remove(self, waiter: W) -> None:
        line, key = self._lines[rank := _rank(waiter)], self._place(waiter)
        if next(iter(line[key])) is waiter:
            line.move_to_end(key)
        del line[key][waiter]
        if not line[key]:
            del line[key]
        if not line:
            del self._lines[rank]
            self._ranks.remove(rank)

    def first_ready(self, may_be_new: bool, but_for: Container[object] = ()) -> W | None:
        """The first sequence that is not paused, and not in one of the groups `but_for`."""
        lines = (self._lines[rank] for rank in self._ranks if may_be_new or not rank[1])
        places = (place for line in lines for key, place in line.items() if key not in but_for)
        return next((waiter for place in places for waiter in place if not waiter.paused), None)

    def last_new(self) -> W | None:
        """The last sequence in the queue that has never run."""
        lines = (self._lines[rank] for rank in reversed(self._ranks) if rank[1])
        return next((next(reversed(next(reversed(line.values())))) for line in lines), None)

    def _place(self, waiter: W) -> W | str:
        return self.groups.get(waiter) or waiter


def _rank(waiter: Waiter) -> Rank:
    return waiter.priority, waiter.is_new
