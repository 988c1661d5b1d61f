"""Decides what each step computes. It knows tokens and pages, and nothing of how they are chosen.

There are no phases: a sequence's computed tokens catch up with its known ones. A prompt is far
behind, a decoding sequence is one behind, and a preempted one starts again from what is cached.
"""

import sys
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from nereid.engine.pages import PagePool, page_key


class Sequence:
    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens  # the last is negative while a device is still choosing it
        self.paused = False  # it keeps its place, and is not computed
        self.seats = 1  # its share of the batch: more if it is going to fork
        self.outputs_from = sys.maxsize  # tokens from here on need states, as the last always does
        self.needs_all_outputs = False  # even of tokens that are in the prefix cache
        self.computed = 0
        self.pages: list[int] = []
        self.page_keys: list[bytes] = []
        self.cached_tokens: int | None = None  # found in the prefix cache when it first ran

    @property
    def first_output(self) -> int:
        return min(self.outputs_from, len(self.tokens) - 1)


@dataclass(slots=True)
class Segment:
    """New tokens on top of a cached prefix."""

    pages: list[int]
    cached: int
    tokens: list[int]
    output_rows: int  # how many of the last tokens need states
    # The last slots may be a tree. This is each node's parent, or -1 for the slot before them.
    parents: list[int] = field(default_factory=list)
    copy_of: int | None = None  # the shared page that its first page to write must start from
    sequence: Sequence | None = None  # for a runner that keeps state for each


S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    def __init__(self, pool: PagePool, page_size: int, seats: int, chunks: bool = True) -> None:
        self.pool = pool
        self.running: list[S] = []  # oldest first
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.preemptions = 0
        self.cached_tokens = 0
        self._page_size = page_size
        self._seats = seats
        self._chunks = chunks

    def add(self, sequence: S) -> None:
        """The sequence must never outgrow the whole pool, or it would block the queue."""
        self.waiting[sequence] = None

    def fork(self, parent: S, child: S) -> None:
        """The child starts with the parent's tokens and shares its pages, until either writes."""
        child.computed, child.page_keys = parent.computed, list(parent.page_keys)
        child.pages = self.pool.acquire(parent.pages, 0) or []
        child.cached_tokens = parent.cached_tokens
        if parent in self.waiting:
            self._put_first(child)
        else:
            self.running.insert(self.running.index(parent) + 1, child)

    def remove(self, sequence: S) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
            return
        self.running.remove(sequence)
        self._mark_computed(sequence, sequence.computed)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def schedule(self, budget: int) -> dict[S, Segment]:
        """As `plan`, for when no step is under way."""
        # Paused sequences may be waiting for the very one that they keep out.
        while not (step := self.plan(budget)) and self.running and self._next_waiting():
            self._preempt_newest()
        return step

    def reserve(self, sequence: S, slots: int) -> bool:
        """Makes room past a scheduled sequence's known tokens, if that costs nobody their pages."""
        missing = self._pages_for(len(sequence.tokens) + slots) - len(sequence.pages)
        pages = self.pool.acquire([], missing) if missing > 0 else []
        sequence.pages += pages or []
        return pages is not None

    def settle(self, sequence: S, computed: int) -> None:
        """Keeps the reserved slots that turned out to hold its tokens, and frees the rest."""
        self._mark_computed(sequence, computed)
        kept = self._pages_for(len(sequence.tokens))
        self.pool.release(sequence.pages[kept:])
        del sequence.pages[kept:]

    def start_over(self) -> None:
        """Stops trusting every page. Sequences keep their tokens and their order."""
        while self.running:
            self._preempt_newest()
        self.pool.forget()

    def plan(self, budget: int) -> dict[S, Segment]:
        """Gives each running sequence a token, and spends `budget` more on the oldest ones.

        The step counts as computed from here on. If it then fails, call `start_over`.
        """
        step: dict[S, Segment] = {}
        index = 0
        while index < len(self.running) or (budget > 0 and self._admit()):
            sequence = self.running[index]
            if sequence.paused:
                index += 1
            elif segment := self._advance(sequence, 1 + budget if self._chunks else sys.maxsize):
                step[sequence] = segment
                budget -= len(segment.tokens) - 1
                index += 1
            else:
                self._preempt_newest()
        return step

    def _next_waiting(self) -> S | None:
        return next((sequence for sequence in self.waiting if not sequence.paused), None)

    def _admit(self) -> bool:
        """Reserves pages for all known tokens, so that a prompt is not begun only to be dropped."""
        sequence = self._next_waiting()
        if sequence is None:
            return False
        if self.running and sum(s.seats for s in [*self.running, sequence]) > self._seats:
            return False
        skippable = (
            sequence.first_output if sequence.needs_all_outputs else len(sequence.tokens) - 1
        )
        shared = self.pool.find(self._keys(sequence, skippable // self._page_size))
        pages = self.pool.acquire(shared, self._pages_for(len(sequence.tokens)) - len(shared))
        if pages is None:
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        sequence.pages, sequence.computed = pages, len(shared) * self._page_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.cached_tokens += sequence.computed
        return True

    def _advance(self, sequence: S, most: int) -> Segment | None:
        """None if there are too few pages."""
        if not self.reserve(sequence, 0):
            return None
        start, copy_of = sequence.computed, None
        if self.pool.is_shared(written := sequence.pages[start // self._page_size]):
            own = self.pool.acquire([], 1)
            if own is None:
                return None
            self.pool.release([written])
            sequence.pages[start // self._page_size], copy_of = own[0], written
        end = min(len(sequence.tokens), start + most)
        # Before they really are, so that requests which arrive together share their pages.
        self._mark_computed(sequence, end)
        output_rows = max(0, end - max(start, sequence.first_output))
        tokens = sequence.tokens[start:end]
        return Segment(sequence.pages, start, tokens, output_rows, [], copy_of, sequence)

    def _mark_computed(self, sequence: S, end: int) -> None:
        # A page that ends in a token still being chosen is named at the next call.
        first = max(0, sequence.computed - 1) // self._page_size
        known = min(end, len(sequence.tokens) - (sequence.tokens[-1] < 0))
        for index in range(first, known // self._page_size):
            self.pool.publish(sequence.pages[index], self._keys(sequence, index + 1)[index])
        sequence.computed = end

    def _preempt_newest(self) -> None:
        sequence = self.running[-1]
        self.remove(sequence)
        self._put_first(sequence)
        self.preemptions += 1

    def _put_first(self, sequence: S) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _pages_for(self, slots: int) -> int:
        return -(-slots // self._page_size)

    def _keys(self, sequence: S, count: int) -> list[bytes]:
        keys, size = sequence.page_keys, self._page_size
        for index in range(len(keys), count):
            tokens = sequence.tokens[index * size : (index + 1) * size]
            keys.append(page_key(keys[-1] if keys else b"", tokens))
        return keys[:count]
