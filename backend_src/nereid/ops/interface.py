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
from nereid.ops.sampling import Sampling

PAGE_SIZE = 16
ROW_UNIT = 16  # a block of a weight begins at a multiple of this
RANK_UNIT = 16  # the room for an adapter's rank is a multiple of this


class ClampedSwiglu(NamedTuple):
    """g * sigmoid(alpha * g) * (up + 1), with g at most `limit` and up within it. Always gated."""

    alpha: float
    limit: float


Activation = Literal["silu", "gelu_tanh", "gelu", "relu2", "sigmoid", "identity"] | ClampedSwiglu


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
    # [tokens, 2], for a model with recurrent layers: the slot of the state that a row starts from,
    # and the slot that gets the state after it. A row that reads NO_SLOT goes on from the row
    # before, so a sequence's first row never does. A slot that one sequence writes, no other
    # touches in that step. A sequence with a tree has at most one row before it, and a padding row
    # has NO_SLOT twice.
    state_slots: Tensor | None = None
    # Two of [tokens], for a model that reads images. A token's row among the step's image
    # features, or 0 for text; and how many later slots of its span it sees, in `sees_ahead` layers.
    image_rows: Tensor | None = None
    ahead: Tensor | None = None
    is_grid: bool = False
    # [tokens, 1], if any row may have a LoRA adapter: the slot that holds it, or NO_SLOT.
    lora_slots: Tensor | None = None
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

# The ops that compute, besides those that only fetch or move numbers.
SEQUENCE_OPS = ("attend", "convolve", "recur")
ARITHMETIC_OPS = ("norm", "activate", "gate", "linear", "per_head", "experts", *SEQUENCE_OPS)

Forward = Callable[[Batch], list[Tensor]]
Change = Callable[[Tensor], object]
Interrupt = Callable[[Callable[[], object]], object]


@dataclass(frozen=True)
class LowRank:
    """Slots for the LoRA adapters of one matrix. A row x with an adapter gains x @ down.T @ up.T.

    The matrix's outputs are up to three parts, one for each module that it stacks. Each part has
    its own down, up and rank.
    """

    down: Tensor  # both in the layout of the ops that made them
    up: Tensor
    ranks: Tensor  # int32 [parts, slots], with 0 where an adapter leaves a part alone
    widths: tuple[int, ...]  # of the parts

    def by_part(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """Splits the last axis."""
        return torch.split(outputs, list(self.widths), -1)


@dataclass(frozen=True)
class Matrix:
    """A weight, or a stack of weights of one shape, as some ops have placed it."""

    data: Tensor  # in the layout of the ops that made it
    bias: Tensor | None
    outputs: int
    inputs: int
    format: Format | None = field(default=None, kw_only=True)
    count: int = field(default=1, kw_only=True)  # of such matrices, for experts or heads
    scales: Tensor | None = field(default=None, kw_only=True)  # and offsets, unless `data` has them
    order: Tensor | None = field(default=None, kw_only=True)  # [count, inputs]; see `Quantized`
    # Stacked modules of different formats. Only `linear` takes such a matrix, which has no data.
    parts: tuple["Matrix", ...] = field(default=(), kw_only=True)
    low_rank: LowRank | None = field(default=None, kw_only=True)  # only `lora_linear` reads it


@dataclass(frozen=True)
class Norm:
    gain: Tensor
    bias: Tensor | None  # LayerNorm's
    eps: float
    centered: bool  # LayerNorm if so, else RMSNorm
    groups: int = 1  # RMSNorm's: equal parts of a row, each normed alone, under one gain


@dataclass(frozen=True)
class Attention:
    """The sizes and constants of one layer's attention, on one rank."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    rotary: Tensor | None  # [positions, width]: cosines, then sines. It turns a head's start.
    query_norm: Norm | None
    key_norm: Norm | None
    softcap: float | None = None  # a scaled score s becomes softcap * tanh(s / softcap)
    slopes: Tensor | None = None  # ALiBi, float32 [heads]: then slope * distance is subtracted
    # Latent attention: the one KV head's values are the first `latent` numbers of its keys, and are
    # not stored again. `key_norm` covers those, and `rotary` the rest of each query and key.
    latent: int | None = None
    value_norm: Norm | None = None
    sinks: Tensor | None = None  # float32 [heads]: the score of one more key, which has no value
    query_scales: Tensor | None = None  # float32 [positions], which multiply the rotated queries
    shares_kv: bool = False  # it has only queries, and reads what an earlier layer has cached
    sees_ahead: bool = False  # it follows `Batch.ahead`. A later slot is at a distance of 0.


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each channel over time. Its state is its last inputs."""

    weight: Tensor  # float32 [taps, channels]; the last tap takes the row itself
    bias: Tensor | None  # float32
    silu: bool  # of the result


@dataclass(frozen=True)
class Recurrence:
    """Linear attention. Each head has a float32 state S of [key_dim, value_dim].

    With dt = softplus(step + step_bias), a row first decays S by exp(rate * dt), and then:

    - Mamba2 (its C, B and x are q, k and v): S += outer(k, dt * v); out = q S + skip * v.
    - The gated delta rule: q and k get unit length, and q is divided by sqrt(key_dim);
      S += outer(k, sigmoid(beta) * (v - k S)); out = q S.
    """

    heads: int
    key_heads: int  # neighbouring heads share their q and k
    key_dim: int
    value_dim: int
    rates: Tensor  # float32 [heads], negative
    step_bias: Tensor  # float32 [heads]
    skip: Tensor | None  # float32 [heads] for Mamba2, and None for the delta rule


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
    expert_scales: Tensor | None = None  # float32 [experts], and by these


@dataclass(frozen=True)
class Experts:
    """A stack of MLPs. A matrix's bias has every expert's, end to end."""

    routing: Routing
    mlp_in: Matrix
    activation: Activation
    mlp_out: Matrix

    @property
    def gated(self) -> bool:
        return self.mlp_in.outputs > self.mlp_out.inputs


class Ops(ABC):
    """The operations that a model is made of, on one device and in one dtype."""

    layout: Layout | None = None  # set by ops that never read a tensor's values on the host
    kernels: tuple[str, ...] = ()  # its methods that are not plain torch, which start-up checks
    is_faster_in_int8 = False  # if so, a quantized file gets int8 activations by default
    page_axis = 2  # of a `kv_cache`
    sampling = Sampling()  # for a runner that chooses tokens on the device
    # The next two are set before any weight is placed.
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
        """Allocates a matrix, for both `linear` and `lookup`. The bias is a placed constant."""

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

    def read(self, matrix: Matrix, rows: Tensor) -> Tensor:
        """Reads back these rows of a matrix's stacked weights. The columns follow its `order`."""
        return self.lookup(matrix, rows)

    def begin(self, batch: Batch) -> None:  # noqa: B027
        """Is called at the start of each forward pass."""

    @abstractmethod
    def kv_cache(self, layers: int, pages: int, attention: Attention) -> Tensor:
        """Allocates [layers, 2 for keys and values or 1 if latent, ...].

        Stale contents must affect no result.
        """

    def kv_caches(self, tables: list[tuple[int, Attention]], pages: int) -> list[Tensor]:
        """A `kv_cache` for each page table, given its count of layers and their attention.

        All are views of one pool, in which a page belongs to one table at a time. Where the tables'
        heads differ, each page is one run of memory, so the ops must follow a cache's strides.
        """
        samples = [self.kv_cache(layers, 1, attention) for layers, attention in tables]
        layers, attention = tables[max(range(len(tables)), key=lambda n: samples[n].numel())]
        pool = self.kv_cache(layers, pages, attention)
        if len({sample.shape[1:] for sample in samples}) == 1:
            return [pool[: len(sample)] for sample in samples]
        return [
            pool.view(pages, -1)[:, : sample.numel()]
            .view(pages, *sample.squeeze(self.page_axis).shape)
            .movedim(0, self.page_axis)
            for sample in samples
        ]

    @abstractmethod
    def state_cache(self, slots: int, owner: Convolution | Recurrence) -> Tensor:
        """Allocates recurrent states, float32 [slots, ...]. Stale ones must affect no result."""

    @abstractmethod
    def move(self, cache: Tensor, attention: Attention, moves: list[tuple[int, int]]) -> None:
        """Copies (from, to) slots in every layer. None may read what an earlier one wrote."""

    @abstractmethod
    def lookup(
        self, table: Matrix, ids: Tensor, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        """Gives the table's rows for these ids, times `scale`, plus the residual."""

    @abstractmethod
    def select(self, x: Tensor, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        """Gives a range of columns. Any that lie before or after those of `x` are zeros."""

    @abstractmethod
    def scale(self, x: Tensor, factor: Tensor, residual: Tensor | None = None) -> Tensor:
        """`x` times a constant of one number, plus the residual."""

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        """`x` times the activated gates: one for each column, or one for the whole row."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """Normalizes each row, and then adds the residual."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def blank_low_rank(
        self, inputs: int, widths: tuple[int, ...], slots: int, rank: int
    ) -> LowRank:
        """Allocates slots for adapters of up to that rank, which is a multiple of RANK_UNIT."""

    @abstractmethod
    def fill_low_rank(
        self, low_rank: LowRank, slot: int, part: int, down: Tensor, up: Tensor
    ) -> None:
        """Replaces a slot's [rank, inputs] and [width, rank] in place. The rank may be 0."""

    @abstractmethod
    def add_low_rank(self, product: Tensor, x: Tensor, low_rank: LowRank, slots: Tensor) -> Tensor:
        """`product` plus the term of each row's adapter. May overwrite `product`."""

    def lora_linear(
        self, x: Tensor, matrix: Matrix, slots: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """`linear`, with the adapters that `slots` names, as a batch's `lora_slots` does."""
        assert matrix.low_rank
        return self.add_low_rank(self.linear(x, matrix, residual), x, matrix.low_rank, slots)

    def for_rows(self, rows: Tensor) -> "Ops":
        """The ops to go on with, once `select` has kept only these rows."""
        return self

    @abstractmethod
    def per_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Multiplies each of a row's `count` heads by a weight of its own.

        A head's columns beyond the weight's inputs follow its outputs unchanged.
        """

    @abstractmethod
    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        """The weighted sum of each row's experts, which the router's logits choose."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """Applies the activation. If gated, a row's activated first half scales its second half."""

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

    @abstractmethod
    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        """Convolves over time, reading and writing `states` as `batch.state_slots` says."""

    @abstractmethod
    def recur(
        self, qkv: Tensor, steps: Tensor, recurrence: Recurrence, states: Tensor, batch: Batch
    ) -> Tensor:
        """Gives [rows, heads * value_dim], and uses `states` as `batch.state_slots` says.

        A row of `steps` has each head's step and then, for the delta rule, each head's beta.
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
        """Gives a faster equivalent of `forward`, whose results last until its next call."""
        return forward
