"""A layer: residual blocks in a row, each a sublayer between norms."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nereid.model.cache import CacheOwner
from nereid.model.cache_layout import LayerCache
from nereid.model.layers.base import LayerContext, Sublayer, SublayerSpec
from nereid.model.shard import WHOLE, Shard
from nereid.ops.interface import Norm, Ops

if TYPE_CHECKING:
    from nereid.model.module_loader import ModuleLoader


@dataclass(frozen=True)
class Block:
    norm: Norm | None
    sublayer: Sublayer
    post_norm: Norm | None
    scale: Tensor | None
    shard: Shard

    def normed(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm(x, self.norm) if self.norm else x

    def add_output(self, ops: Ops, mixed: Tensor, residual: Tensor | None) -> Tensor:
        if not self.post_norm and self.scale is None:
            # One rank's last product adds the residual on its way.
            part = self.sublayer.project(ops, mixed, None if self.shard.rank else residual)
            return self.shard.add_up(ops, part)
        output = self.shard.add_up(ops, self.sublayer.project(ops, mixed, None))
        if self.post_norm:
            output = ops.norm(output, self.post_norm, residual if self.scale is None else None)
        return output if self.scale is None else ops.scale(output, self.scale, residual)


@dataclass(frozen=True)
class Layer:
    blocks: tuple[Block, ...]  # only the first may mix tokens
    scale: Tensor | None

    @property
    def cache_owners(self) -> tuple[CacheOwner, ...]:
        return self.blocks[0].sublayer.cache_owners

    def forward(
        self, ops: Ops, x: Tensor, residual: Tensor, context: LayerContext, is_last: bool
    ) -> Tensor:
        """Runs the blocks. `residual` is `x`, except in a drafter whose first layer is wider."""
        for block in self.blocks:
            x = block.sublayer.mix(ops, block.normed(ops, x), context)
            if is_last and block is self.blocks[0]:
                # Everything is cached by now, so the other rows have no further use.
                rows = context.batch.output_rows
                x, residual = ops.select(x, rows), ops.select(residual, rows)
                if context.layer_input is not None:
                    context = context._replace(layer_input=ops.select(context.layer_input, rows))
                ops = ops.for_rows(rows)
            x = residual = block.add_output(ops, x, residual)
        return x if self.scale is None else ops.scale(x, self.scale)


@dataclass(frozen=True)
class BlockSpec:
    """residual + scale * post_norm(sublayer(norm(residual))). The norms are given by name."""

    norm: str | None
    sublayer: SublayerSpec
    post_norm: str | None = None
    scale: float = 1

    def build(self, loader: "ModuleLoader", at: str) -> Block:
        norm, post_norm = (
            loader.norm(at + name, loader.hidden_size) if name else None
            for name in (self.norm, self.post_norm)
        )
        scale = None
        if self.scale != 1:
            scale = loader.constant(f"{at}{self.norm}.scale", partial(torch.tensor, [self.scale]))
        shard = WHOLE if self.sublayer.sums_ranks else loader.shard
        return Block(norm, self.sublayer.build(loader, at), post_norm, scale, shard)


@dataclass(frozen=True)
class LayerSpec:
    """Usually a mixer's block and then a feed-forward's. Either may be missing."""

    blocks: tuple[BlockSpec, ...]
    scale: str | None = None  # the name of one number that multiplies the layer's output

    def cache(self, shard: Shard) -> LayerCache:
        return self.blocks[0].sublayer.cache(shard)

    def build(self, loader: "ModuleLoader", at: str) -> Layer:
        scale = loader.vector(at + self.scale, 1) if self.scale else None
        return Layer(tuple(block.build(loader, at) for block in self.blocks), scale)


@dataclass(frozen=True)
class Parallel(Sublayer):
    branches: tuple[Block, ...]

    def project(self, ops: Ops, x: Tensor, total: Tensor | None) -> Tensor:
        for branch in self.branches:
            total = branch.add_output(ops, branch.normed(ops, x), total)
        assert total is not None
        return total


@dataclass(frozen=True)
class ParallelSpec(SublayerSpec):
    """The sum of feed-forward networks that take the same input, each between its own norms."""

    branches: tuple[BlockSpec, ...]
    sums_ranks = True

    def products(self, hidden_size: int) -> int:
        return sum(branch.sublayer.products(hidden_size) for branch in self.branches)

    def build(self, loader: "ModuleLoader", at: str) -> Parallel:
        return Parallel(tuple(branch.build(loader, at) for branch in self.branches))
