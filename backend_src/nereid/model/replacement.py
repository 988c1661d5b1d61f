"""Opens the weights of an update, as a checkpoint of the model that is being served."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.checkpoint import Checkpoint, open_weights
from nereid.model.weights.stored import FLOATS, StoredTensor, Weights


@dataclass(frozen=True)
class InMemoryTensor(StoredTensor):
    def read(self, *part: slice) -> Tensor:
        # Rounded on the host, as a file's would be.
        return super().read(*part).cpu()


class ReplacementWeights:
    def __init__(self, served: Checkpoint) -> None:
        """Notes the served checkpoint's tensors, so make it before loading claims them."""
        self._served = replace(served, weights=Weights([]))
        self._others = {s.key for s in served.weights.unclaimed() if s.dtype not in FLOATS.values()}

    def open(self, source: str | Mapping[str, Tensor]) -> Checkpoint:
        if isinstance(source, str):
            weights = open_weights(source, self._served)
        else:
            names, tensors = self._served.spec.names, [_given(*item) for item in source.items()]
            weights = Weights(tensors, names.prefix, names.ignored)
        for stored in weights.unclaimed():
            if stored.dtype not in FLOATS.values() and stored.key not in self._others:
                raise StartupError(f"{stored.title} is {stored.dtype}, not a plain float type")
        return replace(self._served, weights=weights)


def _given(key: object, values: object) -> StoredTensor:
    if not (isinstance(key, str) and isinstance(values, Tensor)):
        raise StartupError(f"{key!r} in the dict is not a tensor with a name")
    if values.is_meta or values.layout != torch.strided:
        raise StartupError(f"{key} in the dict is sparse, or has no values")
    return InMemoryTensor(
        Path("the dict"), key, tuple(values.shape), values.detach(), dtype=values.dtype
    )
