"""A checkpoint's own layer for multi-token prediction.

From the final state at one position and the token at the next, it makes the final state there.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from nereid.model.layers.base import LayerContext
from nereid.model.layers.block import Layer
from nereid.model.module_loader import ModuleLoader
from nereid.model.spec import MtpSpec
from nereid.ops.interface import Batch, Matrix, Norm, Ops


@dataclass(frozen=True)
class MtpLayer:
    embedding_norm: Norm
    hidden_norm: Norm
    projection: Matrix
    layer: Layer
    final_norm: Norm

    @classmethod
    def load(cls, loader: ModuleLoader, spec: MtpSpec) -> "MtpLayer":
        at, hidden = spec.at, loader.hidden_size
        return cls(
            loader.norm(at + spec.embedding_norm, hidden),
            loader.norm(at + spec.hidden_norm, hidden),
            loader.linear(at, (spec.projection,), [hidden], 2 * hidden),
            spec.layer.build(loader, at + spec.layer_at),
            loader.norm(at + spec.final_norm, hidden),
        )

    def forward(
        self, ops: Ops, embedded: Tensor, states: Tensor, batch: Batch, cache: Tensor
    ) -> Tensor:
        inputs = ops.norm(embedded, self.embedding_norm), ops.norm(states, self.hidden_norm)
        x = ops.linear(torch.cat(inputs, dim=1), self.projection)
        x = self.layer.forward(ops, x, x, LayerContext(batch, (cache,)), is_last=True)
        return ops.norm(x, self.final_norm)
