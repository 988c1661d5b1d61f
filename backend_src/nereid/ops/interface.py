"""What every implementation of the ops provides. Activations are [rows, width]."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

PAGE_SIZE = 16

Activation = Literal["silu", "gelu_tanh", "gelu"]


class Batch(NamedTuple):
    """One step's tokens, on the device. All int32.

    A sequence's first `trunk` slots are a chain. The rest are the nodes of a tree, and each sees
    the trunk and its own ancestors.

    A padding row is in no span, and its slot is in a page that no sequence has. Its results may be
    anything, NaN too. Padding spans come last, with no rows, and begin where the real ones end.
    """

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], page * PAGE_SIZE + offset: where each key and value goes
    output_rows: Tensor  # the tokens whose states are wanted
    pages: Tensor  # every sequence's page table, end to end
    spans: Tensor  # [sequences, 6]: first row, rows, cached, first page, trunk, first parent
    # The trees, in two forms. Only ops without a `layout` may read the first.
    parents: Tensor  # every tree's parents, end to end, with -1 for the trunk
    ancestors: Tensor  # [tokens, 2]: 64 bits, low word first, for the nodes that a row sees
    longest: int = 0  # no span has more rows
    is_grid: bool = False


# How ops want a batch of static shape. `packed`: all padding comes last. `grid`: each sequence is
# padded to `longest` rows. Its table is padded too: to whole blocks if `longest` is 1, or else to
# the same length as all others.
Layout = Literal["packed", "grid"]
BLOCK_PAGES = 8

Forward = Callable[[Batch], list[Tensor]]
Change = Callable[[Tensor], object]
Interrupt = Callable[[Callable[[], object]], object]


@dataclass(frozen=True)
class Matrix:
    data: Tensor  # in the layout of the ops that made it
    bias: Tensor | None
    outputs: int
    inputs: int


@dataclass(frozen=True)
class Norm:
    gain: Tensor
    bias: Tensor | None
    eps: float
    centered: bool  # LayerNorm if so, else RMSNorm


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    rotary: Tensor | None  # [positions, head_dim]: cosines, then sines
    query_norm: Norm | None
    key_norm: Norm | None
    softcap: float | None = None  # a scaled score s becomes softcap * tanh(s / softcap)
    slopes: Tensor | None = None  # ALiBi, float32 [heads]: then slope * distance is subtracted


class Ops(ABC):
    layout: Layout | None = None  # set by ops that never read a tensor's values on the host

    def __init__(self, description: str, device: torch.device, dtype: torch.dtype) -> None:
        self.description = description
        self.device = device
        self.dtype = dtype
        self._interrupt: Interrupt = lambda work: work()

    @abstractmethod
    def constant(self, values: Tensor) -> Tensor:
        """Places a gain, a bias or a rotary table where the ops want it."""

    @abstractmethod
    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """Places a [outputs, inputs] weight, for both `linear` and `lookup`."""

    @abstractmethod
    def kv_cache(self, layers: int, pages: int, attention: Attention) -> Tensor:
        """Keys and values, [layers, 2, ...]. Its first contents never affect a result."""

    @abstractmethod
    def move(self, cache: Tensor, attention: Attention, moves: list[tuple[int, int]]) -> None:
        """Copies (from, to) slots in every layer. None may read what an earlier one wrote."""

    @abstractmethod
    def lookup(self, table: Matrix, ids: Tensor, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def select(self, x: Tensor, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """When gated, the activated first half of a row scales its second half."""

    @abstractmethod
    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
        """Rotates, caches, then attends. May overwrite `qkv`.

        The whole batch is cached before any of it attends, so one sequence can read pages that
        another fills in the same step.
        """

    def on_host(self, change: Change, x: Tensor) -> Tensor:
        """Changes `x` in place, by work that no graph can hold."""
        self._interrupt(partial(change, x))
        return x

    @contextmanager
    def interrupted_by(self, interrupt: Interrupt) -> Iterator[None]:
        """Hands over the work of `on_host`, so that a graph can be captured in pieces around it."""
        usual, self._interrupt = self._interrupt, interrupt
        try:
            yield
        finally:
            self._interrupt = usual

    def capture(self, forward: Forward) -> Forward:
        """Gives a faster equal of `forward`, whose results last until its next call."""
        return forward
