"""One rank's share of a model under tensor parallelism.

Each layer is split by heads and by the columns of its MLP or of each expert, and its two outputs
are summed over the ranks. Every rank has the routers and the latents whole. Only rank 0 has the
vocabulary's tables, so the others never see a token or a logit.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from nereid.errors import StartupError
from nereid.ops.interface import Ops

# Columns go in whole tiles of the kernels, where there are enough of them.
COLUMN_UNIT = 64


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    count: int = 1
    add_up: Callable[[Ops, Tensor], Tensor] = lambda ops, x: x  # over the ranks, in place

    def heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """This rank's query heads, and the KV heads that they read. Neither need divide evenly."""
        group = heads // kv_heads
        if self.count > heads:
            raise StartupError(f"--tensor-parallel {self.count} is over its {heads} heads")
        if self.count <= kv_heads:
            own = _part(kv_heads, self.rank, self.count)
            return scaled(own, group), own
        for head in range(kv_heads):
            if self.rank in (sharers := _part(self.count, head, kv_heads)):
                break
        own = _part(group, self.rank - sharers.start, len(sharers))
        return range(head * group + own.start, head * group + own.stop), range(head, head + 1)

    def columns(self, size: int) -> range:
        unit = COLUMN_UNIT if size % COLUMN_UNIT == 0 and size >= COLUMN_UNIT * self.count else 1
        return scaled(_part(size // unit, self.rank, self.count), unit)


WHOLE = Shard()


def scaled(items: range, width: int) -> range:
    return range(items.start * width, items.stop * width)


def _part(size: int, index: int, count: int) -> range:
    return range(size * index // count, size * (index + 1) // count)
