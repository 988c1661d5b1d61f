"""What a runner asks of a model: packed tokens in, hidden states out, and logits from those."""

from abc import ABC, abstractmethod

from torch import Tensor

from nereid.model.spec import DecoderSpec
from nereid.ops.interface import Batch, Forward, Ops


class Network(ABC):
    spec: DecoderSpec
    ops: Ops

    @abstractmethod
    def kv_cache(self, pages: int) -> Tensor:
        """With `spec.layers_a_table` layers. `spec.cache_places` says who uses which."""

    @abstractmethod
    def move(self, cache: Tensor, moves: list[tuple[int, int]]) -> None: ...

    @abstractmethod
    def forward(self, batch: Batch, cache: Tensor, taps: tuple[int, ...] = ()) -> list[Tensor]:
        """For the batch's output rows: the final state, then the input of each tapped layer."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...

    def capture(self, forward: Forward) -> Forward:
        """As the ops', for a network that is made of nothing else."""
        return forward
