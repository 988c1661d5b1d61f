"""One rank's share of a model under tensor parallelism.

Each layer is split by heads and by the columns of its MLP or of each expert, and its two outputs
are summed over the ranks. Every rank has the routers and the latents whole. Only rank 0 has the
vocabulary's tables, so the others never see a token or a logit.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from nereid.errors import StartupError
from nereid.model.spec import DecoderSpec
from nereid.ops.interface import Norm, Ops

# Columns go in whole tiles of the kernels, where there are enough of them.
COLUMN_UNIT = 64


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    count: int = 1
    add_up: Callable[[Ops, Tensor], Tensor] = lambda ops, x: x  # over the ranks, in place

    def heads(self, spec: DecoderSpec) -> tuple[range, range]:
        """Its query heads, and the KV heads that they read. Neither need divide evenly."""
        group = spec.heads // spec.kv_heads
        if self.count > spec.heads:
            raise StartupError(f"--tensor-parallel {self.count} is over its {spec.heads} heads")
        if self.count <= spec.kv_heads:
            own = _part(spec.kv_heads, self.rank, self.count)
            return scaled(own, group), own
        for head in range(spec.kv_heads):
            if self.rank in (sharers := _part(self.count, head, spec.kv_heads)):
                break
        own = _part(group, self.rank - sharers.start, len(sharers))
        return range(head * group + own.start, head * group + own.stop), range(head, head + 1)

    def columns(self, size: int) -> range:
        unit = COLUMN_UNIT if size % COLUMN_UNIT == 0 and size >= COLUMN_UNIT * self.count else 1
        return scaled(_part(size // unit, self.rank, self.count), unit)

    def narrow(self, spec: DecoderSpec) -> DecoderSpec:
        heads, kv_heads = map(len, self.heads(spec))
        if mixture := spec.mixture:
            size, shared = (len(self.columns(n)) for n in (mixture.size, mixture.shared_size))
            spec = replace(spec, mixture=replace(mixture, size=size, shared_size=shared))
        return replace(
            spec,
            heads=heads,
            kv_heads=kv_heads,
            mlp_size=len(self.columns(spec.mlp_size)),
            vocab_size=1 if self.rank else spec.vocab_size,
        )

    def add_to(
        self, ops: Ops, residual: Tensor, part: Callable[[Tensor | None], Tensor], norm: Norm | None
    ) -> Tensor:
        """Adds the sum of the ranks' parts, perhaps normed. A part adds what it is given."""
        if norm:
            return ops.norm(self.add_up(ops, part(None)), norm, residual)
        return self.add_up(ops, part(None if self.rank else residual))


WHOLE = Shard()


def scaled(items: range, width: int) -> range:
    return range(items.start * width, items.stop * width)


def _part(size: int, index: int, count: int) -> range:
    return range(size * index // count, size * (index + 1) // count)
