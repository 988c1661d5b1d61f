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
        return self._rows(torch.outer(torch.arange(length).float(), self.frequencies))

    def on_three_axes(self, positions: Tensor, sections: tuple[int, ...]) -> Tensor:
        """Rows of a table for [tokens, 3] positions in time, height and width.

        The frequencies follow the three in turn. Time gets those that the others' sections leave.
        """
        axes = torch.zeros(len(self.frequencies), dtype=torch.long)
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
        return self._rows(positions[:, axes].float() * self.frequencies)

    def _rows(self, angles: Tensor) -> Tensor:
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude
