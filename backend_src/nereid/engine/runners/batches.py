"""Lays a step's segments out as the ops' Batch."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.engine.scheduler import Segment
from nereid.engine.tables import count_gone
from nereid.ops.interface import PAGE_SIZE, Batch


@dataclass
class Columns:
    """The fields of a Batch, as they are built."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    output_rows: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    spans: list[tuple[int, ...]] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    ancestors: dict[int, int] = field(default_factory=dict)  # by row, for the nodes of trees

    def add(self, segment: Segment, pages: list[int]) -> None:
        """`pages` is one of its tables."""
        first_row, cached = len(self.tokens), segment.cached
        end = cached + len(segment.tokens)
        trunk = end - len(segment.parents)
        skipped = (gone := count_gone(pages)) * PAGE_SIZE
        span = (first_row, end - cached, cached - skipped, len(self.pages), trunk - skipped)
        self.spans.append((*span, len(self.parents)))
        self.tokens += segment.tokens
        self.positions += range(cached, trunk)
        self.slots += [slot_of(pages, index) for index in range(cached, end)]
        self.output_rows += range(len(self.tokens) - segment.output_rows, len(self.tokens))
        self.pages += pages[gone : -(-end // PAGE_SIZE)]
        self.parents += segment.parents
        paths: list[int] = []
        for node, parent in enumerate(segment.parents):
            paths.append(1 << node | (paths[parent] if parent >= 0 else 0))
            if trunk + node >= cached:
                self.ancestors[first_row + trunk + node - cached] = paths[node]
                self.positions.append(trunk - 1 + paths[node].bit_count())

    def pad_rows(self, rows: int, spare_page: int) -> None:
        missing = rows - len(self.tokens)
        self.tokens += [0] * missing
        self.positions += [0] * missing
        self.slots += [spare_page * PAGE_SIZE] * missing

    def pad_pages(self, pages: int, spare_page: int) -> None:
        self.pages += [spare_page] * (pages - len(self.pages))

    def ancestor_words(self) -> NDArray[np.int32]:
        bits = np.zeros(len(self.tokens), np.uint64)
        if self.ancestors:
            bits[list(self.ancestors)] = np.array(list(self.ancestors.values()), np.uint64)
        return bits.view(np.int32)


def make_batch(segments: list[Segment], device: torch.device) -> Batch:
    """Without padding."""
    count = 1 + len(segments[0].more_pages)
    first, *others = (_table_batch(segments, table, device) for table in range(count))
    return first._replace(others=tuple(others)) if others else first


def _table_batch(segments: list[Segment], table: int, device: torch.device) -> Batch:
    columns = Columns()
    for segment in segments:
        columns.add(segment, segment.tables[table])

    def placed(values: object) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.int32)).to(device)

    return Batch(
        tokens=placed(columns.tokens),
        positions=placed(columns.positions),
        slots=placed(columns.slots),
        output_rows=placed(columns.output_rows),
        pages=placed(columns.pages),
        spans=placed(columns.spans),
        parents=placed(columns.parents),
        ancestors=placed(columns.ancestor_words().reshape(-1, 2)),
        longest=max(len(segment.tokens) for segment in segments),
    )


def slot_of(pages: list[int], index: int) -> int:
    return pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE


def pages_read(segment: Segment) -> int:
    """From its first table, which is the longest."""
    return -(-(segment.cached + len(segment.tokens)) // PAGE_SIZE) - count_gone(segment.pages)


def page_copies(segments: list[Segment]) -> list[tuple[int, int]]:
    """The moves that give segments their own copies of the shared pages that they write in."""
    return [
        (shared * PAGE_SIZE + offset, own * PAGE_SIZE + offset)
        for segment in segments
        for shared, own in segment.copies
        for offset in range(segment.cached % PAGE_SIZE)
    ]
