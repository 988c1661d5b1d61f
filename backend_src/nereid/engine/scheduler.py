"""Decides what each step computes. It knows tokens and pages, and nothing of how they are chosen.

There are no phases: a sequence's computed tokens catch up with its known ones. A prompt is far
behind, a decoding sequence is one behind, and a preempted one starts again from what is cached.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from nereid.engine.pages import PagePool, page_key


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    page_keys: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None  # found in the prefix cache when it first ran


@dataclass(slots=True)
class Segment:
    """New tokens on top of a cached prefix."""

    pages: list[int]
    cached: int
    tokens: list[int]
    logit_rows: int  # how many of the last tokens need logits


class Scheduler:
    def __init__(self, pool: PagePool, page_size: int, max_running: int) -> None:
        self.pool = pool
        self.running: list[Sequence] = []  # oldest first
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.preemptions = 0
        self.cached_tokens = 0
        self._page_size = page_size
        self._max_running = max_running

    def add(self, sequence: Sequence) -> None:
        """The sequence must never outgrow the whole pool, or it would block the queue."""
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
            return
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0

    def schedule(self, budget: int) -> dict[Sequence, Segment]:
        """Gives each running sequence a token, and spends `budget` more on the oldest ones.

        The step counts as computed from here on. If it then fails, call `start_over`.
        """
        step: dict[Sequence, Segment] = {}
        while len(step) < len(self.running) or (budget > 0 and self._admit()):
            sequence = self.running[len(step)]
            if self._extend(sequence):
                step[sequence] = self._advance(sequence, 1 + budget)
                budget -= len(step[sequence].tokens) - 1
            else:
                self._preempt_newest()
        return step

    def start_over(self) -> None:
        """Stops trusting every page. Sequences keep their tokens and their order."""
        while self.running:
            self._preempt_newest()
        self.pool.forget()

    def _admit(self) -> bool:
        """Reserves pages for all known tokens, so that a prompt is not begun only to be dropped."""
        if not self.waiting or len(self.running) >= self._max_running:
            return False
        sequence = next(iter(self.waiting))
        # The last token is always computed, because its logits are needed.
        shared = self.pool.find(self._keys(sequence, (len(sequence.tokens) - 1) // self._page_size))
        pages = self.pool.acquire(shared, self._pages_needed(sequence) - len(shared))
        if pages is None:
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        sequence.pages, sequence.computed = pages, len(shared) * self._page_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.cached_tokens += sequence.computed
        return True

    def _extend(self, sequence: Sequence) -> bool:
        missing = self._pages_needed(sequence) - len(sequence.pages)
        pages = self.pool.acquire([], missing) if missing else []
        sequence.pages += pages or []
        return pages is not None

    def _advance(self, sequence: Sequence, most: int) -> Segment:
        start = sequence.computed
        end = sequence.computed = min(len(sequence.tokens), start + most)
        # Published before they are computed, so that requests which arrive together share them.
        for index in range(start // self._page_size, end // self._page_size):
            self.pool.publish(sequence.pages[index], self._keys(sequence, index + 1)[index])
        caught_up = end == len(sequence.tokens)
        return Segment(sequence.pages, start, sequence.tokens[start:end], int(caught_up))

    def _preempt_newest(self) -> None:
        sequence = self.running[-1]
        self.remove(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _pages_needed(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._page_size)

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        keys, size = sequence.page_keys, self._page_size
        for index in range(len(keys), count):
            tokens = sequence.tokens[index * size : (index + 1) * size]
            keys.append(page_key(keys[-1] if keys else b"", tokens))
        return keys[:count]
