"""Lays a step's segments out as the ops' Batch, whose fields are parts of one buffer."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.engine.sequence import Segment
from nereid.engine.tables import count_gone
from nereid.ops.interface import PAGE_SIZE, Batch
from nereid.ops.state_slots import NO_SLOT

SPAN_FIELDS = 6
ALIGNMENT = 4  # in int32 values; a kernel is compiled anew if an address is no multiple of 16
NO_ANCESTORS = bytes(8)

Buffer = TypeVar("Buffer", Tensor, NDArray[np.int32])


@dataclass(slots=True)
class BatchBuilder:
    """Collects the fields of a Batch for one page table, as lists, a segment at a time."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    output_rows: list[int] = field(default_factory=list)
    spans: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    ancestors: bytearray = field(default_factory=bytearray)
    state_slots: list[int] = field(default_factory=list)
    image_rows: list[int] = field(default_factory=list)
    ahead: list[int] = field(default_factory=list)
    image_position: int | None = None  # see `first_image_position`
    image_tokens: int = 0
    lora_slots: list[int] = field(default_factory=list)
    has_lora: bool = False

    def add(self, segment: Segment, table: int) -> None:
        pages = segment.more_pages[table - 1] if table else segment.pages
        first_row, rows, cached = len(self.tokens), len(segment.tokens), segment.cached
        end = cached + rows
        trunk = end - len(segment.parents)
        skipped = (gone := count_gone(pages)) * PAGE_SIZE
        self.spans += first_row, rows, cached - skipped, len(self.pages)
        self.spans += trunk - skipped, len(self.parents)
        self.tokens += segment.tokens
        self.state_slots += segment.state_slots
        if self.has_lora:
            self.lora_slots += [segment.lora_slot] * rows
        self.ancestors += NO_ANCESTORS * (trunk - cached)
        if rows == segment.output_rows == trunk - cached == 1:  # the usual case; ranges are slow
            self.positions.append(cached)
            self.slots.append(slot_of(pages, cached))
            self.output_rows.append(first_row)
        else:
            self.positions += range(cached, trunk)
            self.slots += [slot_of(pages, index) for index in range(cached, end)]
            self.output_rows += range(first_row + rows - segment.output_rows, first_row + rows)
        self.pages += pages[gone : -(-end // PAGE_SIZE)]
        if segment.parents:
            self._add_tree(segment.parents, trunk, cached)
        if self.image_position is not None:
            self._add_images(segment, first_row, self.image_position)

    def pad_rows(self, rows: int, spare_page: int, has_states: bool = False) -> None:
        missing = rows - len(self.tokens)
        self.tokens += [0] * missing
        self.positions += [0] * missing
        self.slots += [spare_page * PAGE_SIZE] * missing
        self.ancestors += NO_ANCESTORS * missing
        self.state_slots += [NO_SLOT, NO_SLOT] * missing * has_states
        if self.image_position is not None:
            self.image_rows += [0] * missing
            self.ahead += [0] * missing
        self.lora_slots += [NO_SLOT] * missing * self.has_lora

    def pad_spans(self, count: int) -> None:
        empty = [len(self.tokens), 0, 0, len(self.pages), 0, 0]
        self.spans += empty * (count - len(self.spans) // SPAN_FIELDS)

    def pad_pages(self, pages: int, spare_page: int) -> None:
        self.pages += [spare_page] * (pages - len(self.pages))

    def packed(self) -> NDArray[np.int32]:
        """All fields in one buffer. `struct` reads lists several times as fast as NumPy does."""
        data = bytearray(self.ancestors)
        for values in self._lists():
            data += bytes(-len(data) % (4 * ALIGNMENT))
            data += struct.Struct(f"{len(values)}i").pack(*values)
        return np.frombuffer(data, np.int32)

    def batch_in(self, buffer: Buffer, place: Callable[[Buffer], Tensor], longest: int) -> Batch:
        """A Batch of views into a buffer that begins with the values of `packed`."""
        end = len(self.ancestors) // 4
        ancestors, parts = buffer[:end], []
        for values in self._lists():
            start = end + -end % ALIGNMENT
            parts.append(buffer[start : (end := start + len(values))])
        tokens, positions, slots, state_slots, loras = parts[:5]
        image_rows, ahead, output_rows, spans, parents, pages = parts[5:]
        return Batch(
            tokens=place(tokens),
            positions=place(positions),
            slots=place(slots),
            output_rows=place(output_rows),
            pages=place(pages),
            spans=place(spans.reshape(-1, SPAN_FIELDS)),
            parents=place(parents),
            ancestors=place(ancestors.reshape(-1, 2)),
            longest=longest,
            state_slots=place(state_slots.reshape(-1, 2)) if self.state_slots else None,
            image_rows=place(image_rows) if self.image_rows else None,
            ahead=place(ahead) if self.ahead else None,
            lora_slots=place(loras.reshape(-1, 1)) if self.has_lora else None,
        )

    def _lists(self) -> list[list[int]]:
        """The fields in the buffer's order. Pages come last, so their count moves no other."""
        by_row = self.tokens, self.positions, self.slots, self.state_slots, self.lora_slots
        return [
            *by_row,
            self.image_rows,
            self.ahead,
            self.output_rows,
            self.spans,
            self.parents,
            self.pages,
        ]

    def _add_images(self, segment: Segment, first_row: int, image_position: int) -> None:
        self.image_rows += [0] * len(segment.tokens)
        self.ahead += [0] * len(segment.tokens)
        self._shift_positions(first_row, segment.shift)
        shift, offset = segment.shift, first_row - segment.cached
        for run in segment.image_runs:
            slots = segment.slots_of(run)
            for slot in slots:
                self.image_tokens += 1
                self.image_rows[offset + slot] = self.image_tokens
                self.ahead[offset + slot] = slots.stop - 1 - slot
                if run.columns:
                    self.positions[offset + slot] = image_position + self.image_tokens
            self._shift_positions(offset + slots.stop, run.shift - shift)
            shift = run.shift

    def _shift_positions(self, first_row: int, shift: int) -> None:
        if shift:
            self.positions[first_row:] = [each + shift for each in self.positions[first_row:]]

    def _add_tree(self, parents: list[int], trunk: int, cached: int) -> None:
        self.parents += parents
        paths: list[int] = []
        for node, parent in enumerate(parents):
            paths.append(1 << node | (paths[parent] if parent >= 0 else 0))
            if trunk + node >= cached:
                self.ancestors += paths[node].to_bytes(8, "little")
                self.positions.append(trunk - 1 + paths[node].bit_count())


def make_batch(
    segments: list[Segment], device: torch.device | str, image_position: int | None = None
) -> Batch:
    """The segments as one Batch, with no padding."""
    longest, batches = max(len(segment.tokens) for segment in segments), []
    has_lora = any(segment.lora_slot != NO_SLOT for segment in segments)
    for table in range(1 + len(segments[0].more_pages)):
        columns = BatchBuilder(image_position=image_position, has_lora=has_lora)
        for segment in segments:
            columns.add(segment, table)
        if str(device) == "cpu":  # NumPy makes views in half the time
            batches.append(columns.batch_in(columns.packed(), torch.from_numpy, longest))
        else:
            buffer = torch.from_numpy(columns.packed()).to(device)
            batches.append(columns.batch_in(buffer, torch.as_tensor, longest))
    return batches[0]._replace(others=tuple(batches[1:])) if batches[1:] else batches[0]


def slot_of(pages: list[int], index: int) -> int:
    return pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE


def pages_read(segment: Segment) -> int:
    """How many pages a segment attends over in its first table, which is the longest."""
    return -(-(segment.cached + len(segment.tokens)) // PAGE_SIZE) - count_gone(segment.pages)


def page_copies(segments: list[Segment]) -> dict[int, list[tuple[int, int]]]:
    """By page table, the moves that give segments their own copies of pages that they write in."""
    moves: dict[int, list[tuple[int, int]]] = {}
    for segment in segments:
        for table, shared, own in segment.copies:
            for offset in range(segment.cached % PAGE_SIZE):
                move = shared * PAGE_SIZE + offset, own * PAGE_SIZE + offset
                moves.setdefault(table, []).append(move)
    return moves
