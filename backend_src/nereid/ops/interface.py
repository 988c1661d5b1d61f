"""What every implementation of the ops provides. Activations are [rows, width]."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from nereid.ops.quantized import Format, Weight

PAGE_SIZE = 16
ROW_UNIT = 16  # a block of a weight begins at a multiple of this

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
    # The same step, for layers that have page tables of their own. A window's table leaves out the
    # pages behind it, and its spans count from the first that it has.
    others: tuple["Batch", ...] = ()

    def for_table(self, table: int) -> "Batch":
        return self.others[table - 1] if table else self


# How ops want a batch of static shape. `packed`: all padding comes last. `grid`: each sequence is
# padded to `longest` rows. Its table is padded too: to whole blocks if `longest` is 1, or else to
# the same length as all others. A grid's trees are whole in their step.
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
    format: Format | None = field(default=None, kw_only=True)
    count: int = field(default=1, kw_only=True)  # of such matrices, for experts or heads
    scales: Tensor | None = field(default=None, kw_only=True)  # and offsets, unless `data` has them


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
    # Latent attention: the one KV head's values are the first `latent` numbers of its keys, and are
    # not stored again. `key_norm` covers those, and `rotary` the rest of each query and key.
    latent: int | None = None


@dataclass(frozen=True)
class Routing:
    """How a row's experts are chosen from the router's logits. Ties go to the lower number."""

    chosen: int
    sigmoid: bool = False  # scores are the logits' sigmoids, not their softmax
    bias: Tensor | None = None  # float32 [experts], added to the scores only for choosing
    groups: int = 1
    chosen_groups: int = 1
    group_top: int = 1  # a group's score is the sum of this many of its best
    normalized: bool = True  # the chosen scores are divided by their sum
    scale: float = 1  # and then multiplied by this


@dataclass(frozen=True)
class Experts:
    """Gated MLPs."""

    routing: Routing
    mlp_in: Matrix
    activation: Activation
    mlp_out: Matrix


class Ops(ABC):
    layout: Layout | None = None  # set by ops that never read a tensor's values on the host
    # Both are set before any weight is placed.
    int8_kv = False  # with a scale for each token's key or value in each head
    int8_activations = False  # for products with integer weights, with a scale for each 32 inputs

    def __init__(self, description: str, device: torch.device, dtype: torch.dtype) -> None:
        self.description = description
        self.device = device
        self.dtype = dtype
        self._interrupt: Interrupt = lambda work: work()

    @abstractmethod
    def constant(self, values: Tensor, exact: bool = False) -> Tensor:
        """Places a gain, a bias or a rotary table where the ops want it. If exact, as float32."""

    @abstractmethod
    def blank(
        self, outputs: int, inputs: int, format: Format | None, count: int, bias: Tensor | None
    ) -> Matrix:
        """Room for weights, for both `linear` and `lookup`. The bias is a placed constant."""

    @abstractmethod
    def fill(self, matrix: Matrix, index: int, first_row: int, block: Weight) -> None:
        """Writes rows of its index-th weight in place. They have the matrix's format."""

    def matrix(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Places a whole [outputs, inputs] weight."""
        values, format = (
            (weight, None) if isinstance(weight, Tensor) else (weight.codes, weight.format)
        )
        placed = None if bias is None else self.constant(bias)
        matrix = self.blank(len(values), values.shape[1], format, 1, placed)
        self.fill(matrix, 0, 0, weight)
        return matrix

    def begin(self, batch: Batch) -> None:  # noqa: B027
        """A forward pass starts."""

    @abstractmethod
    def kv_cache(self, layers: int, pages: int, attention: Attention) -> Tensor:
        """[layers, 2 for keys and values or 1 if latent, ...]. Stale contents affect nothing."""

    @abstractmethod
    def move(self, cache: Tensor, attention: Attention, moves: list[tuple[int, int]]) -> None:
        """Copies (from, to) slots in every layer. None may read what an earlier one wrote."""

    @abstractmethod
    def lookup(
        self, table: Matrix, ids: Tensor, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        """The rows, times `scale`, plus the residual."""

    @abstractmethod
    def select(self, x: Tensor, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """The residual is added afterwards."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def per_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        """A row is `count` heads, each with a weight of its own.

        A head's columns beyond the weight's inputs follow its outputs unchanged.
        """

    @abstractmethod
    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        """The weighted sum of each row's experts, which the router's logits choose."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """When gated, the activated first half of a row scales its second half."""

    @abstractmethod
    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: Tensor,
        batch: Batch,
        latents: Tensor | None = None,
    ) -> Tensor:
        """Rotates, caches, then attends. May overwrite its inputs.

        For latent attention `qkv` has only the queries, and `latents` the keys.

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
