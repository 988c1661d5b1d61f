"""What a runner asks of a model: packed tokens in, hidden states out, and logits from those."""

from abc import ABC, abstractmethod

from torch import Tensor

from nereid.model.cache import Cache
from nereid.model.spec import DecoderSpec
from nereid.ops.interface import Batch, Forward, Ops


class Network(ABC):
    spec: DecoderSpec
    ops: Ops

    @abstractmethod
    def make_cache(self, pages: int, states: int = 0) -> Cache: ...

    @abstractmethod
    def forward(self, batch: Batch, cache: Cache, taps: tuple[int, ...] = ()) -> list[Tensor]:
        """Gives the output rows' final states, and then their input to each tapped layer."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...

    def capture(self, forward: Forward) -> Forward:
        """Gives a faster equivalent of `forward`, if the network is made of nothing but ops."""
        return forward
