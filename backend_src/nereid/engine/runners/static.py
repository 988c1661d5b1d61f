"""Runs steps in a fixed set of shapes, through buffers that never move, so graphs can replay."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.devices.base import Device, Work
from nereid.engine.runners.base import Runner
from nereid.engine.runners.batches import BatchBuilder, page_copies
from nereid.engine.runners.buckets import Bucket, GridBuckets, PackedBuckets, StepCapacity, fit
from nereid.engine.runners.head import StaticHead
from nereid.engine.runners.images import first_image_position, load_image_rows
from nereid.engine.runners.shape_cache import ShapeCache
from nereid.engine.search.draws import Draw, Drawn
from nereid.engine.sequence import Segment
from nereid.model.decoder import Decoder
from nereid.model.lora.buffers import LoraBuffers
from nereid.ops.interface import BLOCK_PAGES, PAGE_SIZE, Batch

MOVES = [16, 256]  # the sizes to which lists of slot moves are padded


class StaticRunner(Runner):
    can_draw = True

    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        capacity: StepCapacity,
        taps: tuple[int, ...] = (),
        state_count: int = 0,
        lora: LoraBuffers | None = None,
    ) -> None:
        super().__init__(capacity.pool_pages, state_count)
        self.lora = lora
        self._device, self._taps, ops = device, taps, decoder.ops
        self._uncompiled = decoder
        self._decoder = replace(decoder, run_layer=device.compile(decoder.run_layer))
        self._is_grid = ops.layout == "grid"
        self.buckets = (GridBuckets if self._is_grid else PackedBuckets)(device.settings, capacity)
        self.capacity = capacity
        self.cache = decoder.make_cache(self.page_count + 1, state_count + 1)

        largest = Bucket(*map(max, zip(*self.buckets.all, strict=True)))
        size = len(self._blank(largest).packed())
        self.windows = decoder.spec.cache.windows
        self._inputs = [
            torch.zeros(size, dtype=torch.int32, device=ops.device) for _ in self.windows
        ]
        # The last row takes every state that is not wanted.
        shape = (1 + len(taps), capacity.rows + 1, decoder.spec.hidden_size)
        self._states = list(torch.zeros(shape, dtype=ops.dtype, device=ops.device))
        self._head = StaticHead(
            device, decoder, self._states[0], capacity.sequences, self.shape_stats
        )

        # Largest first, so that the others' graphs fit in the memory that it takes.
        by_size = sorted(self.buckets.all, key=lambda bucket: (-bucket.rows, -bucket.pages))
        self._passes = ShapeCache("a step of", by_size, self._record, self.shape_stats)
        self._moves = ShapeCache("moves of slots:", MOVES, self._prepare_moves, self.shape_stats)
        kinds: list[ShapeCache[Any, Any]] = [self._head.shapes, self._moves, self._passes]
        self._shapes = [(kind, key) for kind in kinds for key in kind.keys]
        self.shape_count = len(self._shapes)

    def warm(self, shape: int) -> None:
        kind, key = self._shapes[shape]
        kind.warm(key)

    def submit(self, segments: list[Segment]) -> list[Tensor]:
        return self._run(segments, self._passes.__getitem__)

    def run_both_ways(self, segments: list[Segment]) -> tuple[Tensor, Tensor]:
        """A step's final states as a graph gives them, and as the ops do one by one."""
        for run in self.buckets.plan(segments):
            self._passes.warm(run.bucket)
        self._states[0].fill_(torch.nan)
        replayed = self.submit(segments)[0].clone()
        return replayed, self._run(segments, partial(self._work, self._uncompiled))[0]

    def _run(self, segments: list[Segment], work_for: Callable[[Bucket], Work]) -> list[Tensor]:
        for table, moves in page_copies(segments).items():
            self.move(table, moves)
        first_states = [0, *accumulate(segment.output_rows for segment in segments)]
        passes = self.buckets.plan(segments)
        for run in passes:
            replay = work_for(run.bucket)
            rows: Sequence[int] = range(first_states[-1])
            if len(passes) > 1:
                rows = [row for at in run.members for row in range(*first_states[at : at + 2])]
            members = [segments[at] for at in run.members]
            for table in range(len(self.windows)):
                self._upload(table, self._padded(run.bucket, table, members, rows))
            load_image_rows(self._decoder, members)
            replay()
        padding = sum(run.bucket.rows for run in passes) - sum(len(s.tokens) for s in segments)
        self.shape_stats.buckets = [run.bucket[:3] for run in passes]
        self.shape_stats.padding = padding
        return self._states

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        return self._head.logits(rows)

    def states(self, rows: range) -> NDArray[np.float32]:
        return self._head.states(rows)

    def draw(self, draws: list[Draw]) -> Callable[[], list[Drawn]]:
        return self._head.draw(draws)

    def move(self, table: int, moves: list[tuple[int, int]]) -> None:
        for first in range(0, len(moves), MOVES[-1]):
            some = moves[first : first + MOVES[-1]]
            self._moves[fit(MOVES, len(some)) or MOVES[-1]](table, some)

    def dummy_step(self, rows: int) -> None:
        """Runs a step to be timed, and samples on the device. Rows past a full batch are drafts."""
        count = min(rows, self.capacity.sequences)
        length = min(rows // count, self.capacity.queries, PAGE_SIZE)
        self.submit(self._dummy_segments(count, length))
        self.draw([Draw(row) for row in range(count * length)])()

    def _prepare_moves(self, count: int) -> Callable[[int, list[tuple[int, int]]], None]:
        spare = self.page_count * PAGE_SIZE

        def move(table: int, moves: list[tuple[int, int]]) -> None:
            self.cache.move(table, moves + [(spare, spare)] * (count - len(moves)))

        for table in range(len(self.windows)):
            move(table, [])
        return move

    def _record(self, bucket: Bucket) -> Work:
        work = self._work(self._decoder, bucket)
        if bucket.queries > 1 and not self._device.settings.graph_prompts:
            work()
            return work
        return self._device.record(work, self._decoder.ops)

    def _work(self, decoder: Decoder, bucket: Bucket) -> Work:
        blank = self._blank(bucket)
        for table in range(len(self.windows)):
            self._upload(table, blank)
        views = [blank.batch_in(each, torch.as_tensor, bucket.queries) for each in self._inputs]
        state_rows = views[0].output_rows
        rows = torch.arange(bucket.rows, dtype=torch.int32, device=state_rows.device)
        first, *rest = (view._replace(output_rows=rows, is_grid=self._is_grid) for view in views)
        return partial(self._forward, decoder, first._replace(others=tuple(rest)), state_rows)

    def _forward(self, decoder: Decoder, batch: Batch, state_rows: Tensor) -> None:
        drawn = self._head.tokens.index_select(0, (~batch.tokens).clamp(min=0))
        batch = batch._replace(tokens=torch.where(batch.tokens < 0, drawn, batch.tokens))
        results = decoder.forward(batch, self.cache, self._taps)
        for states, result in zip(self._states, results, strict=True):
            states.index_copy_(0, state_rows.long(), result)

    def _blank(self, bucket: Bucket) -> BatchBuilder:
        columns = self._padded(bucket, 0, [], [])
        columns.pad_pages(bucket.pages, self.page_count)
        return columns

    def _padded(
        self, bucket: Bucket, table: int, segments: list[Segment], state_rows: Sequence[int]
    ) -> BatchBuilder:
        """A pass's padded inputs. `output_rows` holds where each row's state is to be written."""
        columns = BatchBuilder(
            image_position=first_image_position(self._decoder), has_lora=self.lora is not None
        )
        spare, has_states = self.page_count, self.state_count > 0
        pages_each = BLOCK_PAGES if bucket.queries == 1 else bucket.pages // bucket.sequences
        for count, segment in enumerate(segments, 1):
            columns.add(segment, table)
            if self._is_grid:
                columns.pad_rows(count * bucket.queries, spare, has_states)
                columns.pad_pages(-(-len(columns.pages) // pages_each) * pages_each, spare)
        columns.pad_spans(bucket.sequences)
        columns.pad_rows(bucket.rows, spare, has_states)
        if self._is_grid:  # otherwise the stale end of the tables is never read
            columns.pad_pages(bucket.pages, spare)
        destinations = [self.capacity.rows] * bucket.rows
        for row, state_row in zip(columns.output_rows, state_rows, strict=True):
            destinations[row] = state_row
        columns.output_rows = destinations
        columns.parents = []  # their number varies, and static ops read the ancestors
        return columns

    def _upload(self, table: int, columns: BatchBuilder) -> None:
        values = columns.packed()
        self._device.upload(self._inputs[table][: len(values)], values)
