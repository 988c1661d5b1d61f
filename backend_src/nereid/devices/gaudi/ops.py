"""The static ops, with Gaudi's fused kernels."""

from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor, nn

from nereid.devices.gaudi.cache import InPlaceCacheOps
from nereid.ops.interface import Matrix, Norm


@dataclass(frozen=True)
class ModuleMatrix(Matrix):
    """A matrix whose weights are in `parent[name]`, a module that Neural Compressor may replace."""

    parent: nn.ModuleDict
    name: str


class GaudiOps(InPlaceCacheOps):
    name = "static-shape ops with Gaudi's fused kernels"
    kernels = ("norm", "attend")

    @classmethod
    def replaced_with(cls, op: str) -> tuple[str, ...]:
        return (op, "fused_attention") if op == "attend" else (op,)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._sdpa = import_module("habana_frameworks.torch.hpex.kernels").FusedSDPA
        self._rms_norm = import_module("habana_frameworks.torch.hpex.normalization").FusedRMSNorm

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        if norm.centered or norm.groups > 1 or residual is not None:
            return super().norm(x, norm, residual)
        normed: Tensor = self._rms_norm.apply(x, norm.gain, norm.eps)
        return normed

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if not isinstance(matrix, ModuleMatrix):
            return super().linear(x, matrix, residual)
        product: Tensor = matrix.parent[matrix.name](x)
        return product if residual is None else product + residual

    def fused_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, is_seen: Tensor, scale: float
    ) -> Tensor:
        bias = torch.zeros_like(is_seen, dtype=queries.dtype).masked_fill(~is_seen, -torch.inf)
        # It takes no keyword arguments. Recomputing avoids keeping the whole matrix of scores.
        dropout, is_causal, softmax_mode, recomputes = 0.0, False, "None", True
        attended: Tensor = self._sdpa.apply(
            queries, keys, values, bias, dropout, is_causal, scale, softmax_mode, recomputes
        )
        return attended
