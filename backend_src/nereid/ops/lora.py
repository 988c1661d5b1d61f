"""The ops for a step in which rows have LoRA adapters."""

from torch import Tensor

from nereid.ops.delegating import DelegatingOps
from nereid.ops.interface import Matrix, Ops


class LoraOps(DelegatingOps):
    """Its `linear` adds each row's adapter, so that no sublayer needs to know of them."""

    def __init__(self, main: Ops, slots: Tensor) -> None:
        super().__init__(main)
        self._slots = slots

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if matrix.low_rank is None:
            return self._main.linear(x, matrix, residual)
        return self._main.lora_linear(x, matrix, self._slots, residual)

    def for_rows(self, rows: Tensor) -> Ops:
        return LoraOps(self._main, self._main.select(self._slots, rows))
