"""Decides what each step computes. It knows tokens and pages, and nothing of how they are chosen.

There are no phases: a sequence's computed tokens catch up with its known ones. A prompt is far
behind, a decoding sequence is one behind, and a preempted one starts again from what is cached.
"""

import math
import sys
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from nereid.engine.pages import PagePool, page_key, salt_key
from nereid.engine.tables import PageTables, Tables
from nereid.engine.waiting import Waiting
from nereid.options import MAX_SEQUENCES


class Sequence:
    def __init__(self, tokens: list[int], priority: int = 0, salt: str = "") -> None:
        self.tokens = tokens  # the last is negative while a device is still choosing it
        self.priority = priority  # lower is more urgent
        self.salt = salt  # it shares pages only with those that have the same
        self.paused = False  # it keeps its place, and is not computed
        self.batch_slots = 1  # its share of the batch: more if it is going to fork
        self.outputs_from = sys.maxsize  # tokens from here on need states, as the last always does
        self.needs_all_outputs = False  # even of tokens that are in the prefix cache
        self.computed = 0
        self.tables: Tables = []
        self.page_keys: list[bytes] = []
        self.cached_tokens: int | None = None  # found in the prefix cache when it first ran

    @property
    def is_new(self) -> bool:
        return self.cached_tokens is None

    @property
    def pages(self) -> list[int]:
        return self.tables[0] if self.tables else []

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
    # The shared pages that its first pages to write must start from: (shared, own).
    copies: list[tuple[int, int]] = field(default_factory=list)
    more_pages: Tables = field(default_factory=list)  # of a model with several tables
    sequence: Sequence | None = None  # for a runner that keeps state for each

    @property
    def tables(self) -> Tables:
        return [self.pages, *self.more_pages]


S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    def __init__(
        self,
        pool: PagePool,
        page_size: int,
        max_sequences: int,
        chunks: bool = True,
        windows: tuple[int | None, ...] = (None,),
        attention_cost_position: float = math.inf,
    ) -> None:
        """A token at the position `attention_cost_position` is twice as much work as the first."""
        self.pool = pool
        self.running: list[S] = []  # most urgent first, then oldest first
        self.waiting = Waiting[S]()
        self.preemptions = 0
        self.prompt_tokens = self.cached_tokens = 0
        self.admits_new = True  # or only those that have run before
        self._page_tables = PageTables(pool, page_size, windows)
        self._page_size = page_size
        self._max_sequences = max_sequences
        self._chunks = chunks
        self._attention_cost_position = attention_cost_position

    @property
    def streams(self) -> int:
        return sum(len(each.tokens) - each.computed <= 1 for each in self.running)

    def work_of(self, position: int) -> float:
        return 1 + position / self._attention_cost_position

    def add(self, sequence: S) -> None:
        """The sequence must never outgrow the whole pool, or it would block the queue."""
        self.waiting.add(sequence)

    def fork(self, parent: S, child: S) -> None:
        """The child starts with the parent's tokens and shares its pages, until either writes."""
        child.computed, child.page_keys = parent.computed, list(parent.page_keys)
        child.tables = [list(table) for table in parent.tables]
        if child.tables:
            self._page_tables.extend(child.tables, 0, 0, is_new=True)
        child.cached_tokens = parent.cached_tokens
        if parent in self.waiting:
            self.waiting.add(child, first=True)
        else:
            self.running.insert(self.running.index(parent) + 1, child)

    def remove(self, sequence: S) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._mark_computed(sequence, sequence.computed)
        self._page_tables.shorten(sequence.tables, 0)
        sequence.tables, sequence.computed = [], 0

    def restart(self, sequence: S) -> None:
        """To be called before its tokens are rewritten. It goes to the front of the queue."""
        self.remove(sequence)
        self.waiting.add(sequence, first=True)
        sequence.page_keys = []

    def has_begun_any(self) -> bool:
        return bool(self.running) or self.waiting.has_begun_any

    def schedule(self, budget: int, work: float = math.inf) -> dict[S, Segment]:
        """As `plan`, for when no step is under way."""
        # Paused sequences may be waiting for the very one that they keep out.
        while not (step := self.plan(budget, work)) and self.running and self._next_waiting():
            self._preempt_newest()
        return step

    def reserve(self, sequence: S, slots: int) -> bool:
        """Makes room past a scheduled sequence's known tokens, if that costs nobody their pages."""
        end = len(sequence.tokens) + slots
        return self._page_tables.extend(sequence.tables, end, end)

    def settle(self, sequence: S, computed: int) -> None:
        """Keeps the reserved slots that turned out to hold its tokens, and frees the rest."""
        self._mark_computed(sequence, computed)
        self._page_tables.shorten(sequence.tables, len(sequence.tokens))

    def start_over(self) -> None:
        """Stops trusting every page. Sequences keep their tokens and their order."""
        while self.running:
            self._preempt_newest()
        self.pool.forget()

    def plan(self, budget: int, work: float = math.inf) -> dict[S, Segment]:
        """Gives each running sequence a token, and the first ones more, within both limits.

        The step counts as computed from here on. If it then fails, call `start_over`.
        """
        step: dict[S, Segment] = {}
        index = 0
        while index < len(self.running) or (
            budget > 0 and self._admit(self._max_chunk_tokens(budget))
        ):
            if budget > 0:
                self._admit_urgent(index, self._max_chunk_tokens(budget))
                if index == len(self.running):
                    break
            sequence = self.running[index]
            price = self.work_of(sequence.computed)
            extra = int(max(0, min(budget, work / price)))
            # A search that had few beams for a while can grow beyond the seats that are left.
            if sequence.paused or len(step) >= max(self._max_sequences, MAX_SEQUENCES):
                index += 1
            elif segment := self._advance(sequence, self._max_chunk_tokens(extra)):
                step[sequence] = segment
                spent = len(segment.tokens) - 1
                budget = budget - spent if sequence.computed == len(sequence.tokens) else 0
                work -= spent * price
                index += 1
            else:
                self._preempt_newest()
        return step

    def _next_waiting(self) -> S | None:
        return self.waiting.first_ready(may_be_new=self.admits_new)

    def _max_chunk_tokens(self, budget: int) -> int:
        return 1 + budget if self._chunks else sys.maxsize

    def _admit_urgent(self, index: int, most: int) -> None:
        """Lets one in ahead of the less urgent ones from `index` on, which make room for it."""
        if not self.waiting.outranks(priority := self.running[index].priority):
            return
        if (sequence := self._next_waiting()) is None or sequence.priority >= priority:
            return
        while not self._admit(most):
            if index == len(self.running):
                return
            self._preempt_newest()
        self.running.insert(index, self.running.pop())

    def _admit(self, most: int) -> bool:
        """Reserves pages for all known tokens, so that a prompt is not begun only to be dropped."""
        sequence = self._next_waiting()
        if sequence is None:
            return False
        if (
            self.running
            and sum(s.batch_slots for s in [*self.running, sequence]) > self._max_sequences
        ):
            return False
        skippable = (
            sequence.first_output if sequence.needs_all_outputs else len(sequence.tokens) - 1
        )
        tables = self._page_tables.cached(self._keys(sequence, skippable // self._page_size))
        cached, known = len(tables[0]) * self._page_size, len(sequence.tokens)
        if not self._page_tables.extend(tables, known, min(known, cached + most), is_new=True):
            return False
        self.waiting.remove(sequence)
        self.running.append(sequence)
        sequence.tables, sequence.computed = tables, cached
        if sequence.is_new:
            sequence.cached_tokens = sequence.computed
            self.prompt_tokens += known
            self.cached_tokens += sequence.computed
        return True

    def _advance(self, sequence: S, most: int) -> Segment | None:
        """None if there are too few pages."""
        tables, start = sequence.tables, sequence.computed
        end = min(len(sequence.tokens), start + most)
        self._page_tables.slide(tables, start)
        if not self._page_tables.extend(tables, len(sequence.tokens), end):
            return None
        if (copies := self._page_tables.unshare(tables, start)) is None:
            return None
        # Before they really are, so that requests which arrive together share their pages.
        self._mark_computed(sequence, end)
        output_rows = max(0, end - max(start, sequence.first_output))
        tokens = sequence.tokens[start:end]
        return Segment(tables[0], start, tokens, output_rows, [], copies, tables[1:], sequence)

    def _mark_computed(self, sequence: S, end: int) -> None:
        # A page that ends in a token still being chosen is named at the next call.
        first = max(0, sequence.computed - 1) // self._page_size
        known = min(end, len(sequence.tokens) - (sequence.tokens[-1] < 0))
        for index in range(first, known // self._page_size):
            self._page_tables.publish(
                sequence.tables, index, self._keys(sequence, index + 1)[index]
            )
        sequence.computed = end

    def _preempt_newest(self) -> None:
        """Preempts the newest of the lowest-priority sequences, and requeues it first."""
        sequence = self.running[-1]
        self.remove(sequence)
        self.waiting.add(sequence, first=True)
        self.preemptions += 1

    def _keys(self, sequence: S, count: int) -> list[bytes]:
        keys, size = sequence.page_keys, self._page_size
        for index in range(len(keys), count):
            tokens = sequence.tokens[index * size : (index + 1) * size]
            keys.append(page_key(keys[-1] if keys else salt_key(sequence.salt), tokens))
        return keys[:count]
