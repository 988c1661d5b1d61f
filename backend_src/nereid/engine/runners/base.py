"""What the engine asks of a runner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nereid.engine import tables
from nereid.engine.search.draws import Draw, Drawn
from nereid.engine.sequence import Segment, chain_state_slots
from nereid.model.lora.buffers import LoraBuffers
from nereid.ops.interface import PAGE_SIZE


@dataclass
class ShapeStats:
    """How static steps were padded, for the step trace and the metrics."""

    # The last step's sequences, queries and pages in each pass, and its rows of padding.
    buckets: list[tuple[int, int, int]] = field(default_factory=list)
    padding: int = 0
    late_shapes: int = 0  # how many shapes were prepared after the warm-up


class Runner(ABC):
    page_size = PAGE_SIZE
    windows: tuple[int | None, ...] = (None,)  # each page table's sliding window
    can_draw = False  # it has `draw`, and takes tokens that are still on the device
    # A runner for a vendor's whole model may lack any of these four abilities.
    can_move = True  # it copies KV slots, as forks need
    gives_hidden_states = True  # it gives every token's state, as drafts and scoring need
    can_chunk = True  # it can compute a prompt over several steps
    can_reuse_prefixes = True

    shape_count = 0  # how many shapes `warm` can prepare
    lora: LoraBuffers | None = None  # if the model has slots for adapters

    def __init__(self, page_count: int, state_count: int = 0) -> None:
        """The scheduler gets that many pages and recurrent states. One more of each is spare."""
        self.page_count, self.state_count = page_count, state_count
        self.shape_stats = ShapeStats()

    @abstractmethod
    def submit(self, segments: list[Segment]) -> list[Tensor]:
        """Starts the step, and gives the decoder's states, which last until the next one.

        An accelerator may still be working when this returns.
        """

    @abstractmethod
    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        """The logits of these rows of the last step's states, in rising order. Waits for it."""

    def states(self, rows: range) -> NDArray[np.float32]:
        """These rows of the last step's final states, on the host. Waits for the step."""
        raise NotImplementedError

    def draw(self, draws: list[Draw]) -> Callable[[], list[Drawn]]:
        """Starts choosing tokens on the device. The result waits for them.

        In the next step, a token of ~n stands for the n-th of these.
        """
        raise NotImplementedError

    @abstractmethod
    def move(self, table: int, moves: list[tuple[int, int]]) -> None:
        """Copies (from, to) slots in the layers of one page table."""

    def write_lora(self, slot: int, path: str) -> Iterator[None]:
        """Iterating puts the adapter in the slot, a little at a time. Steps may run in between."""
        assert self.lora
        return self.lora.write(slot, path)

    @property
    def cache_tokens(self) -> int:
        """How many tokens the pool holds, if each takes a slot in every page table."""
        return self.page_count // len(self.windows) * self.page_size

    def longest(self, chunk: int) -> int:
        return tables.longest(self.page_count, self.page_size, self.windows, chunk)

    def warm(self, shape: int) -> None:  # noqa: B027
        """Prepares one of the `shape_count` shapes, touching no request's pages."""

    def note_idle(self) -> None:  # noqa: B027
        """Called when the engine has no request left."""

    def dummy_step(self, rows: int) -> None:
        """Runs a decoding step to be timed. It overwrites recurrent states: none may be in use."""
        self.submit(self._dummy_segments(rows, 1))
        self.logits(range(rows))

    def _dummy_segments(self, count: int, tokens: int) -> list[Segment]:
        first, *more = [[self.page_count]] * len(self.windows)
        segments = [Segment(first, 0, [0] * tokens, tokens, more_pages=more) for _ in range(count)]
        # Each segment gets its own state, since reading and writing it is much of a row's cost.
        for index, segment in enumerate(segments if self.state_count else []):
            slot = index % self.state_count
            segment.state_slots = chain_state_slots(tokens, slot, slot)
        return segments


def to_host(values: Tensor) -> NDArray[np.float32]:
    is_ready = values.is_cpu and values.dtype == torch.float32  # `to` is slow to find that out
    return (values if is_ready else values.to("cpu", torch.float32)).numpy()
