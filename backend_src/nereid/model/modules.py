"""Describes a checkpoint's norms and matrices to a placer, cut to one rank's share."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from nereid.model.shard import WHOLE, Shard
from nereid.model.spec import DecoderSpec, Names
from nereid.model.weights.plan import Placer
from nereid.model.weights.source import Source, Weights
from nereid.ops.interface import Matrix, Norm


class Cut(NamedTuple):
    """An axis of a weight, and the parts of it that this rank keeps. Inputs have one part."""

    size: int
    kept: list[range]

    @classmethod
    def of(cls, axis: "int | Cut") -> "Cut":
        return axis if isinstance(axis, Cut) else cls(axis, [range(axis)])

    def shifted(self, offset: int) -> list[range]:
        return [range(offset + part.start, offset + part.stop) for part in self.kept]


def keep_decoder(weights: Weights, names: Names) -> None:
    """Drops other models' tensors, and gives the decoder's their usual names."""
    if not (names.foreign or names.wrapper):
        return
    matches = (re.match(names.foreign, name) for name in weights if names.foreign)
    foreign, wrapper = tuple({m[0] for m in matches if m}), re.compile(f"^{names.wrapper or ''}")
    weights.keep_as({n: wrapper.sub("", n) for n in weights if not n.startswith(foreign)})


class Modules:
    def __init__(
        self, spec: DecoderSpec, weights: Weights, placer: Placer, shard: Shard = WHOLE
    ) -> None:
        keep_decoder(weights, spec.names)
        self.shard = shard
        self.spec, self.names, self.weights, self.placer = spec, spec.names, weights, placer

    def columns(self, size: int) -> Cut:
        return Cut(size, [self.shard.columns(size)])

    def table(self, module: str, rows: int) -> Source:
        width = self.spec.hidden_size
        stored = self.weights.claim(f"{module}.weight", rows, width)
        zeros = Source.computed(1, width, partial(torch.zeros, 1, width))
        return zeros if self.shard.rank else Source.of(stored)

    def norm(self, module: str, width: int, eps: float | None = None) -> Norm:
        def part(name: str, offset: float = 0) -> Tensor:
            name = f"{module}.{name}"
            read = self.weights.claim(name, width).read
            return self.placer.constant(name, (lambda: read().float() + offset) if offset else read)

        centered, gain = self.spec.centered_norm, part("weight", self.spec.norm_offset)
        return Norm(gain, part("bias") if centered else None, eps or self.spec.norm_eps, centered)

    def linear(
        self,
        at: str,
        modules: tuple[str, ...],
        outputs: Sequence[int | Cut],
        inputs: int | Cut,
        biased: bool,
        order: list[int] | None = None,
    ) -> Matrix:
        """Stacks the modules, and may reorder the rows that it keeps."""
        names = tuple(at + module for module in modules)
        source, biases = self.stacked(names, outputs, inputs, biased)

        def bias() -> Tensor:
            return torch.cat([read() for read in biases])[order or slice(None)]

        # The ranks' products over split inputs are summed, so only one may add the bias.
        has_bias = biased and not (isinstance(inputs, Cut) and self.shard.rank)
        source = source.reordered(order) if order else source
        return self.placer.matrix(names, [source], bias if has_bias else None)

    def stacked(
        self,
        modules: tuple[str, ...],
        outputs: Sequence[int | Cut],
        inputs: int | Cut,
        biased: bool = False,
    ) -> tuple[Source, list[Callable[[], Tensor]]]:
        """A single module holds all the outputs already stacked."""
        cuts, (width, (columns,)) = list(map(Cut.of, outputs)), Cut.of(inputs)
        transposed = self.names.transposed
        weights: list[Source] = []
        biases: list[Callable[[], Tensor]] = []
        for module, own in zip(
            modules, [[c] for c in cuts] if modules[1:] else [cuts], strict=True
        ):
            size, parts = _end_to_end(own)
            shape = (width, size) if transposed else (size, width)
            stored = self.weights.claim(f"{module}.weight", *shape)
            weights += [Source.of(stored, rows, columns, transposed) for rows in parts]
            if biased:
                stored = self.weights.claim(f"{module}.bias", size)
                biases += [partial(stored.read, slice(rows.start, rows.stop)) for rows in parts]
        return Source.stack(weights), biases

    def experts(
        self,
        at: str,
        modules: tuple[str, ...],
        fused: str,
        count: int,
        outputs: Sequence[int | Cut],
        inputs: int | Cut,
        key: str,
    ) -> Matrix:
        """From each expert's modules, or from the one tensor for all that transformers can save."""
        if at + fused not in self.weights:
            each = (tuple(f"{at}{index}.{module}" for module in modules) for index in range(count))
            stack = [self.stacked(own, outputs, inputs)[0] for own in each]
            return self.placer.matrix(tuple(at + module for module in modules), stack, key=key)
        size, parts = _end_to_end(list(map(Cut.of, outputs)))
        width, (columns,) = Cut.of(inputs)
        stored = self.weights.claim(at + fused, count, size, width)
        stack = [
            Source.stack([Source.of(stored, rows, columns, expert=index) for rows in parts])
            for index in range(count)
        ]
        return self.placer.matrix((at + fused,), stack, key=key)


def _end_to_end(cuts: list[Cut]) -> Cut:
    *starts, size = accumulate((cut.size for cut in cuts), initial=0)
    return Cut(
        size, [p for cut, start in zip(cuts, starts, strict=True) for p in cut.shifted(start)]
    )
