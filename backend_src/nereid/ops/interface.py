"""What every implementation of the ops provides. Activations are [rows, width]."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

PAGE_SIZE = 16

Activation = Literal["silu", "gelu_tanh", "gelu"]


class Batch(NamedTuple):
    """One step's tokens, packed without padding. All int32.

    A sequence's first `trunk` slots are a chain. The rest are the nodes of a tree, and each sees
    the trunk and its own ancestors.
    """

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens], page * PAGE_SIZE + offset: where each key and value goes
    output_rows: Tensor  # the tokens whose states are wanted
    pages: Tensor  # every sequence's page table, end to end
    parents: Tensor  # on the host: every tree's parents, end to end, with -1 for the trunk
    # [sequences, 6] on the host: first row, rows, cached, first page, trunk, first parent
    spans: Tensor


Forward = Callable[[Batch], list[Tensor]]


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


class Ops(ABC):
    def __init__(self, description: str, device: torch.device, dtype: torch.dtype) -> None:
        self.description = description
        self.device = device
        self.dtype = dtype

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

    def capture(self, forward: Forward) -> Forward:
        """Gives a faster equal of `forward`, whose results last until its next call."""
        return forward
