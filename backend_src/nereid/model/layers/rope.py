"""Rotary position embeddings."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor = field(repr=False)  # half as many as the dimensions that it turns
    amplitude: float
    length: int = field(compare=False)  # the longest context for which it is valid

    def table(self, length: int) -> Tensor:
        angles = torch.outer(torch.arange(length).float(), self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude
