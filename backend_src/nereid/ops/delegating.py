"""A base for ops that change a few of another set's."""

from contextlib import AbstractContextManager

from torch import Tensor

from nereid.ops.interface import (
    Activation,
    Attention,
    Batch,
    Change,
    Convolution,
    Experts,
    Interrupt,
    LowRank,
    Matrix,
    Norm,
    Ops,
    Recurrence,
)
from nereid.ops.quantized import Format, Weight


class DelegatingOps(Ops):
    """Passes every op but `linear` to the main set. One that `Ops` composes stays composed."""

    def __init__(self, main: Ops) -> None:
        super().__init__(main.description, main.device, main.dtype)
        self.layout, self._main = main.layout, main
        self.sampling = main.sampling
        self.int8_kv, self.int8_activations = main.int8_kv, main.int8_activations

    def begin(self, batch: Batch) -> None:
        self._main.begin(batch)

    def lookup(
        self, table: Matrix, ids: Tensor, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        return self._main.lookup(table, ids, residual, scale)

    def per_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._main.per_head(x, matrix)

    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        return self._main.experts(x, logits, experts, residual)

    def blank_low_rank(
        self, inputs: int, widths: tuple[int, ...], slots: int, rank: int
    ) -> LowRank:
        return self._main.blank_low_rank(inputs, widths, slots, rank)

    def fill_low_rank(
        self, low_rank: LowRank, slot: int, part: int, down: Tensor, up: Tensor
    ) -> None:
        self._main.fill_low_rank(low_rank, slot, part, down, up)

    def add_low_rank(self, product: Tensor, x: Tensor, low_rank: LowRank, slots: Tensor) -> Tensor:
        return self._main.add_low_rank(product, x, low_rank, slots)

    def constant(self, values: Tensor, exact: bool = False) -> Tensor:
        return self._main.constant(values, exact)

    def blank(
        self, outputs: int, inputs: int, format: Format | None, count: int, bias: Tensor | None
    ) -> Matrix:
        return self._main.blank(outputs, inputs, format, count, bias)

    def fill(self, matrix: Matrix, index: int, first_row: int, block: Weight) -> None:
        self._main.fill(matrix, index, first_row, block)

    def kv_cache(self, layers: int, pages: int, attention: Attention) -> Tensor:
        return self._main.kv_cache(layers, pages, attention)

    def kv_caches(self, tables: list[tuple[int, Attention]], pages: int) -> list[Tensor]:
        return self._main.kv_caches(tables, pages)

    def state_cache(self, slots: int, owner: Convolution | Recurrence) -> Tensor:
        return self._main.state_cache(slots, owner)

    def move(self, cache: Tensor, attention: Attention, moves: list[tuple[int, int]]) -> None:
        self._main.move(cache, attention, moves)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return self._main.select(x, rows)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return self._main.columns(x, start, stop)

    def scale(self, x: Tensor, factor: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._main.scale(x, factor, residual)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return self._main.gate(x, gates, activation)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self._main.norm(x, norm, residual)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return self._main.activate(x, activation, gated)

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: Tensor,
        batch: Batch,
        latents: Tensor | None = None,
    ) -> Tensor:
        return self._main.attend(qkv, attention, cache, batch, latents)

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        return self._main.convolve(x, convolution, states, batch)

    def recur(
        self, qkv: Tensor, steps: Tensor, recurrence: Recurrence, states: Tensor, batch: Batch
    ) -> Tensor:
        return self._main.recur(qkv, steps, recurrence, states, batch)

    def on_host(self, change: Change, x: Tensor) -> Tensor:
        return self._main.on_host(change, x)

    def interrupted_by(self, interrupt: Interrupt) -> AbstractContextManager[None]:  # type: ignore[override]
        return self._main.interrupted_by(interrupt)
