"""What every kind of sublayer provides: a mixer of tokens, or a feed-forward network."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from nereid.model.cache import CacheOwner
from nereid.model.cache_layout import LayerCache
from nereid.model.shard import Shard
from nereid.ops.interface import Batch, Ops

if TYPE_CHECKING:
    from nereid.model.module_loader import ModuleLoader


class LayerContext(NamedTuple):
    """What a layer gets in a step besides the hidden states."""

    batch: Batch  # with the layer's own page table
    cache: tuple[Tensor, ...]  # one for each of its mixer's `cache_owners`
    layer_input: Tensor | None = None  # the tokens' embedding for this layer, if there is one


class Sublayer(ABC):
    """A loaded sublayer. It runs in two halves, so that the last layer can drop rows between."""

    @property
    def cache_owners(self) -> tuple[CacheOwner, ...]:
        return ()

    def mix(self, ops: Ops, x: Tensor, context: LayerContext) -> Tensor:
        """The first half: whatever needs the cache or the step's other rows."""
        return x

    @abstractmethod
    def project(self, ops: Ops, x: Tensor, total: Tensor | None) -> Tensor:
        """The second half, row by row: this rank's part of the output, added to `total`."""


class SublayerSpec(ABC):
    """A sublayer's sizes and tensor names. Each subclass is a frozen dataclass."""

    sums_ranks = False  # its output is whole on every rank, not a part to be summed

    def cache(self, shard: Shard) -> LayerCache:
        """What one rank keeps between steps."""
        return None

    @property
    def attention_products(self) -> int:
        """How many multiplications a token takes for each token before it."""
        return 0

    @abstractmethod
    def products(self, hidden_size: int) -> int:
        """About how many multiplications a token takes, apart from attention's."""

    @abstractmethod
    def build(self, loader: "ModuleLoader", at: str) -> Sublayer:
        """Claims the sublayer's tensors, whose names all begin with `at`."""
