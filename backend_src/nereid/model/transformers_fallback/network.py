"""The `Network` whose layers are transformers' own modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from nereid.errors import StartupError
from nereid.model.cache import Cache
from nereid.model.failures import first_line
from nereid.model.network import Network
from nereid.model.shard import Shard
from nereid.model.spec import DecoderSpec
from nereid.model.transformers_fallback.check import check_against_eager
from nereid.model.transformers_fallback.loader import SkeletonLoader
from nereid.model.transformers_fallback.packed_model import PackedModel
from nereid.model.transformers_fallback.probe import ModelProbe
from nereid.model.transformers_fallback.skeleton import Skeleton
from nereid.model.weights.plan import Placer
from nereid.model.weights.stored import Weights
from nereid.ops.interface import Attention, Batch


@contextmanager
def explaining_failures(config: Any) -> Iterator[None]:
    try:
        yield
    except Exception as cause:  # the modules may raise anything
        raise StartupError(
            f"the architecture {config.model_type!r} in config.json is not built in, and cannot "
            f"run as transformers' modules: {first_line(cause):.300}"
        ) from cause


class TransformersNetwork(Network):
    def __init__(
        self, probe: ModelProbe, spec: DecoderSpec, weights: Weights, placer: Placer, shard: Shard
    ) -> None:
        if shard.count > 1:
            raise StartupError(f"--tensor-parallel cannot split a {probe.config.model_type} model")
        self.spec, self.ops = spec, placer.ops
        skeleton = Skeleton(probe.config, probe.trust_remote_code)
        self._matrices = SkeletonLoader(skeleton, weights, placer).fill(probe.placed)
        self._packed = PackedModel(skeleton, probe)

    def make_cache(self, pages: int, states: int = 0) -> Cache:
        # Checked here, because a network that is built only to be sized or updated never runs.
        with explaining_failures(self._packed.probe.config):
            check_against_eager(self._packed, self.ops)
        owners = [(attention,) for attention in self._packed.probe.attentions.values()]
        return Cache(self.ops, self.spec.cache, owners, pages, states)

    def forward(self, batch: Batch, cache: Cache, taps: tuple[int, ...] = ()) -> list[Tensor]:
        if taps:
            raise StartupError("a drafter cannot read the layers of transformers' modules")

        def attend(layer: int, attention: Attention, qkv: Tensor) -> Tensor:
            own, (pages,) = batch.for_table(self.spec.cache.table_of(layer)), cache.layers[layer]
            return self.ops.attend(qkv.to(self._matrices.dtype), attention, pages, own)

        self.ops.begin(batch)
        return [self._packed.states(batch, attend).index_select(0, batch.output_rows)]

    def logits(self, states: Tensor) -> Tensor:
        return self._packed.logits(states)
