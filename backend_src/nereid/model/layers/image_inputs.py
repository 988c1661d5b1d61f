"""How an image's features enter the decoder: through tables that the batch's rows point into.

A runner fills the tables before each step, so a recorded or captured pass needs no change.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nereid.model.layers.attention import AttentionSpec
from nereid.model.layers.rope import Rope
from nereid.ops.interface import Batch, Ops

if TYPE_CHECKING:
    from nereid.model.module_loader import ModuleLoader


@dataclass(frozen=True)
class ImageInputs:
    # Each has a row of zeros for text, then the step's image tokens. The first replaces their
    # embeddings, and the others are added to the outputs of the first layers.
    features: list[Tensor]
    is_text: Tensor  # [rows, 1]
    one: Tensor
    # For rotary on three axes: the rope, and the rows of its table past the context's end.
    rope: Rope | None
    rotary: Tensor | None

    @classmethod
    def load(cls, loader: "ModuleLoader") -> "ImageInputs | None":
        if not (spec := loader.spec.images):
            return None
        zeros = partial(torch.zeros, spec.table_rows, loader.hidden_size)
        rope = loader.spec.find(AttentionSpec)[0].rope if spec.axes else None
        return cls(
            [loader.constant(f"images.{n}", zeros, False) for n in range(1 + spec.deep_layers)],
            loader.constant("images.is_text", partial(torch.eye, spec.table_rows, 1), False),
            loader.constant("images.one", partial(torch.ones, 1), False),
            rope,
            loader.rotary(rope)[loader.spec.context_length :] if rope else None,
        )

    def replace_embeddings(self, ops: Ops, embedded: Tensor, batch: Batch) -> Tensor:
        assert batch.image_rows is not None
        text = ops.gate(embedded, ops.select(self.is_text, batch.image_rows), "identity")
        return self.add(ops, 0, text, batch)

    def add(self, ops: Ops, level: int, hidden: Tensor | None, batch: Batch) -> Tensor:
        assert batch.image_rows is not None
        rows = ops.select(self.features[level], batch.image_rows)
        return rows if hidden is None else ops.scale(rows, self.one, hidden)
