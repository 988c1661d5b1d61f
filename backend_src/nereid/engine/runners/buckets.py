"""The shapes that static steps are padded to, and which segments go in which."""

import itertools
import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

from nereid.engine.runners.batches import pages_read
from nereid.engine.sequence import Segment
from nereid.ops.interface import BLOCK_PAGES, PAGE_SIZE
from nereid.options import MAX_DRAFT_LENGTH, MAX_DRAFT_ROWS, MAX_SEQUENCES
from nereid.settings import Settings

# Up to this many rows, a pass is bound by reading the weights, so padding beats a second pass.
FREE_ROWS = 256
DRAFT_QUERIES = (8, MAX_DRAFT_LENGTH + 1)


class Bucket(NamedTuple):
    sequences: int
    queries: int  # the most rows of one sequence
    pages: int  # of all its sequences together
    rows: int


@dataclass(frozen=True)
class StepCapacity:
    """The most sequences, prompt tokens and pages that a step can have."""

    sequences: int
    prompt_tokens: int
    context_pages: int
    pool_pages: int

    @classmethod
    def of(cls, settings: Settings, context_length: int, pool_pages: int) -> "StepCapacity":
        # A draft's nodes take slots past the context's end, and one request may exceed the batch.
        context_pages = min(pool_pages, -(-(context_length + MAX_DRAFT_LENGTH) // PAGE_SIZE))
        sequences = max(settings.batch_size, MAX_SEQUENCES)
        return cls(sequences, settings.prefill_tokens, context_pages, pool_pages)

    @property
    def queries(self) -> int:
        return 1 + self.prompt_tokens + MAX_DRAFT_LENGTH

    @property
    def rows(self) -> int:
        return self.sequences + self.prompt_tokens + max(self.sequences, MAX_DRAFT_ROWS)


@dataclass
class Pass:
    """One forward pass of the decoder, for some or all of a step's segments."""

    bucket: Bucket
    members: list[int] = field(default_factory=list)  # its segments' places in the step
    longest: int = 0  # the pages of its longest context
    blocks: int = 0  # its contexts' total, each rounded up to blocks of BLOCK_PAGES


def ladder(unit: int, top: int, growth: float) -> list[int]:
    """Multiples of `unit`, each about `growth` times the last, up to the first to reach `top`."""
    rungs, last = [], -(-top // unit)
    rung = 1
    while rung * min(growth, 1.25) <= last:
        rungs.append(rung)
        rung = max(rung + 1, int(rung * growth))
    return [unit * rung for rung in [*rungs, last]]


def round_ladder(top: int, growth: float) -> list[int]:
    """Multiples of 8, evenly spaced between powers of two, so that full chunks need no padding."""
    if growth >= 2:
        return ladder(8, top, growth)
    rungs, steps = [8], 2 ** round(-math.log2(growth - 1))
    while rungs[-1] < top:
        rungs.append(rungs[-1] + max(8, (1 << rungs[-1].bit_length() - 1) // steps))
    return [*rungs[:-1], top + -top % 8]


def fit(rungs: list[int], size: int) -> int | None:
    """The smallest rung that holds `size`, if any does."""
    index = bisect_left(rungs, size)
    return rungs[index] if index < len(rungs) else None


class Buckets(ABC):
    all: list[Bucket]

    def __init__(self, settings: Settings, capacity: StepCapacity, growth: float) -> None:
        """Coarsens the ladders until there are few enough, or they have only their ends left."""
        while True:
            self._choose(settings, capacity, growth)
            if len(self.all) <= settings.max_buckets or growth > 1e6:
                break
            growth *= min(growth, 1.5)

    @abstractmethod
    def _choose(self, settings: Settings, capacity: StepCapacity, growth: float) -> None: ...

    @abstractmethod
    def plan(self, segments: list[Segment]) -> list[Pass]: ...


class PackedBuckets(Buckets):
    """For kernels that read lengths on the device: only the rows are padded, in one pass."""

    def __init__(self, settings: Settings, capacity: StepCapacity) -> None:
        super().__init__(settings, capacity, growth=1.125)

    def _choose(self, settings: Settings, capacity: StepCapacity, growth: float) -> None:
        def bucket(rows: int, queries: int) -> Bucket:
            sequences = min(rows, capacity.sequences)
            return Bucket(sequences, queries, sequences * capacity.context_pages, rows)

        # Decoding is bound by reading the weights, so its padding costs less.
        self._decoding = [1, 2, 4, *round_ladder(capacity.sequences, growth**2)]
        if settings.batch_bucket:
            self._decoding = ladder(settings.batch_bucket, capacity.sequences, growth**2)
        self._mixed = round_ladder(capacity.rows, growth)
        self._by_rows = {(rows, False): bucket(rows, rows) for rows in self._mixed}
        self._by_rows |= {(rows, True): bucket(rows, 1) for rows in self._decoding}
        self.all = list(self._by_rows.values())

    def plan(self, segments: list[Segment]) -> list[Pass]:
        rows = sum(len(segment.tokens) for segment in segments)
        decodes = rows == len(segments)
        padded = fit(self._decoding if decodes else self._mixed, rows)
        assert padded, "the step is over its capacity"
        return [Pass(self._by_rows[padded, decodes], list(range(len(segments))))]


class GridBuckets(Buckets):
    """Pads sequences, queries and pages. Decoding, drafts and prompts may each need a pass."""

    def __init__(self, settings: Settings, capacity: StepCapacity) -> None:
        super().__init__(settings, capacity, growth=2)

    def _choose(self, settings: Settings, capacity: StepCapacity, growth: float) -> None:
        prompts = ladder(settings.prompt_bucket, capacity.queries, growth)
        drafts = [queries for queries in DRAFT_QUERIES if queries < prompts[0]]
        self._queries = sorted({1, *drafts, *prompts})
        self._sequences = {1: _batch_sizes(settings.batch_bucket, capacity.sequences, growth)}
        for queries in self._queries[1:]:
            unit = settings.prefill_batch_bucket if queries in prompts else 1
            most = min(capacity.sequences, max(FREE_ROWS, capacity.prompt_tokens) // queries)
            self._sequences[queries] = ladder(unit, max(1, most), 2 * growth)

        # Attention gathers a pass's pages, so a pass holds about a pool's worth at most.
        contexts = ladder(BLOCK_PAGES, capacity.context_pages, growth)
        most_pages = max(capacity.pool_pages, contexts[-1])
        self._pages: dict[tuple[int, int], list[int]] = {}
        for queries, sizes in self._sequences.items():
            for count in sizes:
                if queries == 1:
                    top = min(most_pages, count * contexts[-1])
                    totals = ladder(count * BLOCK_PAGES, top, growth)
                else:
                    held = [p for p in contexts[:-1] if p * PAGE_SIZE >= queries] + contexts[-1:]
                    totals = [
                        count * p for p in held if count * p <= most_pages or count == sizes[0]
                    ]
                self._pages[queries, count] = totals
        self.all = [
            Bucket(count, queries, pages, count * queries)
            for (queries, count), totals in self._pages.items()
            for pages in totals
        ]

    def plan(self, segments: list[Segment]) -> list[Pass]:
        passes: list[Pass] = []
        # A sequence may begin on pages that an earlier one fills in this step.
        filled_in: dict[int, int] = {}
        for place, segment in enumerate(segments):
            pages, queries = pages_read(segment), fit(self._queries, len(segment.tokens))
            assert queries, "the segment is over the step's capacity"
            written = segment.cached // PAGE_SIZE
            tables = segment.tables if len(passes) > 1 else []
            waits = (filled_in[page] for t in tables for page in filled_in.keys() & t[:written])
            for index in itertools.count(max(waits, default=0)):
                if index == len(passes):
                    passes.append(Pass(Bucket(0, queries, 0, 0)))
                if self._join(passes[index], place, queries, pages):
                    break
                assert passes[index].members, "the context is over the step's capacity"
            filled_in |= {page: index for table in segment.tables for page in table[written:]}
        return passes

    def _join(self, run: Pass, place: int, queries: int, pages: int) -> bool:
        is_alike, queries = queries == run.bucket.queries, max(queries, run.bucket.queries)
        longest, blocks = max(run.longest, pages), run.blocks + -(-pages // BLOCK_PAGES)
        count = fit(self._sequences[queries], len(run.members) + 1)
        if count is None or not (is_alike or count * queries <= FREE_ROWS):
            return False
        needed = blocks * BLOCK_PAGES if queries == 1 else count * longest
        if (total := fit(self._pages[queries, count], needed)) is None:
            return False
        run.bucket = Bucket(count, queries, total, count * queries)
        run.longest, run.blocks = longest, blocks
        run.members.append(place)
        return True


def _batch_sizes(unit: int | None, most: int, growth: float) -> list[int]:
    if unit:
        return ladder(unit, most, growth)
    return [*ladder(1, 8, max(2, growth))[:-1], *ladder(8, most, growth)]
