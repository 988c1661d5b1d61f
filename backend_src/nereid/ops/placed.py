"""Ops for a model that has some of its matrices on other devices than the main one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nereid.ops.delegating import DelegatingOps
from nereid.ops.exchange import Exchange
from nereid.ops.interface import (
    Batch,
    Experts,
    Matrix,
    Ops,
)


@dataclass(frozen=True)
class PlacedMatrix(Matrix):
    """A matrix with a copy on each device that runs it, in prefill or in decoding."""

    copies: dict[Ops, Matrix]
    prefill: Ops
    decode: Ops

    @classmethod
    def of(cls, copies: dict[Ops, Matrix], prefill: Ops, decode: Ops) -> "PlacedMatrix":
        one = copies[decode]
        shape = one.outputs, one.inputs
        return cls(torch.empty(0), None, *shape, copies, prefill, decode, count=one.count)


class PlacedOps(DelegatingOps):
    """Runs each matrix on its own device.

    Activations stay on the main device, and what runs elsewhere interrupts its graphs.
    """

    def __init__(self, main: Ops, others: list[Ops]) -> None:
        super().__init__(main)
        self.description += "".join(f"; {ops.device} with {ops.description}" for ops in others)
        # Activations have the type of the gains that multiply them.
        self._types = {ops: ops.constant(torch.zeros(1)).dtype for ops in others}
        self._is_decoding = False
        self._exchange = Exchange(main.device)
        self._elsewhere = torch.compiler.disable(self._run_elsewhere)  # type: ignore[no-untyped-call]

    def begin(self, batch: Batch) -> None:
        self._is_decoding = batch.longest == 1
        self._main.begin(batch)

    def lookup(
        self, table: Matrix, ids: Tensor, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        ops, own = self._find(table)
        if ops is self._main:
            return ops.lookup(own, ids, residual, scale)
        rows: Tensor = self._elsewhere(
            ops, lambda ids: ops.lookup(own, ids, None, scale), [ids], own.inputs, residual
        )
        return rows

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if matrix.parts:
            product = torch.cat([self.linear(x, part) for part in matrix.parts], 1)
            return product if residual is None else product + residual
        ops, own = self._find(matrix)
        if ops is self._main:
            return ops.linear(x, own, residual)
        rows: Tensor = self._elsewhere(
            ops, lambda x: ops.linear(x, own), [x], own.outputs, residual
        )
        return rows

    def per_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        ops, own = self._find(matrix)
        if ops is self._main:
            return ops.per_head(x, own)
        width = x.shape[1] + own.count * (own.outputs - own.inputs)
        rows: Tensor = self._elsewhere(ops, lambda x: ops.per_head(x, own), [x], width, None)
        return rows

    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        (ops, first), (_, second) = self._find(experts.mlp_in), self._find(experts.mlp_out)
        own = replace(experts, mlp_in=first, mlp_out=second)
        if ops is self._main:
            return ops.experts(x, logits, own, residual)

        def run(x: Tensor, logits: Tensor) -> Tensor:
            held = vars(own.routing).items()
            moved: dict[str, Any] = {k: v.to(ops.device) for k, v in held if isinstance(v, Tensor)}
            routing = replace(own.routing, **moved)
            # A padding row's logits may be NaN.
            return ops.experts(x, logits.nan_to_num(), replace(own, routing=routing))

        rows: Tensor = self._elsewhere(ops, run, [x, logits], x.shape[1], residual)
        return rows

    def _find(self, matrix: Matrix) -> tuple[Ops, Matrix]:
        if not isinstance(matrix, PlacedMatrix):
            return self._main, matrix
        ops = matrix.decode if self._is_decoding else matrix.prefill
        return ops, matrix.copies[ops]

    def _run_elsewhere(
        self,
        ops: Ops,
        run: Callable[..., Tensor],
        inputs: list[Tensor],
        width: int,
        residual: Tensor | None,
    ) -> Tensor:
        result = torch.empty(len(inputs[0]), width, dtype=self.dtype, device="meta")
        *held, result = self._exchange.carve(*inputs, result)
        for target, source in zip(held, inputs, strict=True):
            target.copy_(source)
        types = [self._types[ops] if each.is_floating_point() else each.dtype for each in held]

        def change(result: Tensor) -> None:
            moved = (each.to(ops.device, dtype) for each, dtype in zip(held, types, strict=True))
            result.copy_(run(*moved))

        if len(result):
            self.on_host(change, result)
        return result.clone() if residual is None else result + residual
