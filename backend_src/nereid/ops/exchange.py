"""The buffer through which a graph's pieces hand tensors to work on the host."""

from itertools import accumulate

import torch
from torch import Tensor

ALIGNMENT = 64  # bytes


class Exchange:
    """One buffer for all layers and graphs, as any tensor in the host's work stays allocated."""

    def __init__(self, device: torch.device) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device=device)

    def carve(self, *models: Tensor) -> list[Tensor]:
        """Gives views shaped like these. A real run precedes a capture, so no capture grows it."""
        *starts, end = accumulate((m.nbytes + -m.nbytes % ALIGNMENT for m in models), initial=0)
        if end > len(self._bytes):
            self._bytes = self._bytes.new_empty(2 * end)
        return [
            self._bytes[start : start + model.nbytes].view(model.dtype).view(model.shape)
            for start, model in zip(starts, models, strict=True)
        ]
