"""Describes a checkpoint's norms and matrices to a placer, cut to one rank's share."""

import re
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from nereid.model.cut import Cut
from nereid.model.layers.rope import Rope
from nereid.model.lora.projection import Projection
from nereid.model.shard import WHOLE, Shard
from nereid.model.spec import DecoderSpec
from nereid.model.weights.plan import Placer, Read
from nereid.model.weights.source import MatrixSource, same_order
from nereid.model.weights.stored import StoredTensor, Weights
from nereid.ops.interface import Convolution, Matrix, Norm


def keep_decoder_tensors(weights: Weights, spec: DecoderSpec) -> None:
    """Drops other models' tensors, and gives the decoder's their usual names."""
    names, renamed = spec.names, {name: spec.names.renamed(name) for name in weights}
    matches = (re.match(names.foreign, name) for name in renamed.values() if names.foreign)
    foreign = tuple({m[0] for m in matches if m} - {spec.mtp and spec.mtp.at})
    weights.keep_as({old: new for old, new in renamed.items() if not new.startswith(foreign)})


class ModuleLoader:
    """Claims tensors for the sublayers that are being built. The placer reads the matrices."""

    def __init__(
        self, spec: DecoderSpec, weights: Weights, placer: Placer, shard: Shard = WHOLE
    ) -> None:
        self.spec, self.weights, self.placer, self.shard = spec, weights, placer, shard
        self.hidden_size = spec.hidden_size
        self._claimed: dict[str, StoredTensor] = {}
        self._constants: dict[str, Tensor] = {}
        self._ropes: dict[int, int] = {}  # the number of each that has been seen, by its id

    def __contains__(self, name: str) -> bool:
        return name in self.weights or name in self._claimed

    def unsharded(self) -> "ModuleLoader":
        """A loader for a part that this rank holds whole. It shares the constants."""
        whole = copy(self)
        whole.shard = WHOLE
        return whole

    def claim(self, name: str, *shape: int) -> StoredTensor:
        """Claims a tensor. It may be claimed again, as several matrices may be cut from it."""
        if name not in self._claimed:
            self._claimed[name] = self.weights.claim(name, *shape)
        return self._claimed[name]

    def drop(self, at: str, *modules: str) -> None:
        """Ignores modules that a checkpoint may have and the model does not use."""
        unused = tuple(f"{at}{module}." for module in modules)
        self.weights.keep_as({name: name for name in self.weights if not name.startswith(unused)})

    def columns(self, size: int) -> Cut:
        return Cut(size, [self.shard.columns(size)])

    def constant(self, name: str, read: Read, exact: bool = True) -> Tensor:
        """Places a constant, once for each name. Unless `exact`, it has the activations' type."""
        if name not in self._constants:
            self._constants[name] = self.placer.constant(name, read, exact)
        return self._constants[name]

    def vector(
        self,
        name: str,
        axis: int | Cut,
        change: Callable[[Tensor], Tensor] = lambda values: values,
        exact: bool = True,
    ) -> Tensor:
        cut = Cut.of(axis)
        stored = self.claim(name, cut.size)
        return self.constant(name, lambda: change(_kept(stored, cut).float()), exact)

    def rotary(self, rope: Rope) -> Tensor:
        name = f"rotary.{self._ropes.setdefault(id(rope), len(self._ropes))}"
        images = self.spec.images  # on three axes, a step's image tokens get rows of their own
        rows = self.spec.context_length + (images.table_rows if images and images.axes else 0)
        return self.constant(name, partial(rope.table, rows), exact=False)

    def norm(self, module: str, width: int, eps: float | None = None) -> Norm:
        kind = self.spec.norm
        gain = self.vector(f"{module}.weight", width, lambda x: x + kind.offset, exact=False)
        bias = self.vector(f"{module}.bias", width, exact=False) if kind.centered else None
        return Norm(gain, bias, eps or kind.eps, kind.centered)

    def convolution(
        self, module: str, channels: Cut, taps: int, biased: bool, silu: bool
    ) -> Convolution:
        stored = self.claim(f"{module}.weight", channels.size, 1, taps)
        weight = self.constant(module, lambda: _kept(stored, channels)[:, 0].T.contiguous())
        return Convolution(
            weight, self.vector(f"{module}.bias", channels) if biased else None, silu
        )

    def table(self, module: str, rows: int, width: int | None = None) -> MatrixSource:
        """A table of embeddings. Ranks other than 0 see no token, and get a row of zeros."""
        width = width or self.hidden_size
        stored = self.claim(f"{module}.weight", rows, width)
        zeros = MatrixSource.computed(1, width, partial(torch.zeros, 1, width))
        return zeros if self.shard.rank else MatrixSource.of(stored)

    def linear(
        self,
        at: str,
        modules: tuple[str, ...],
        outputs: Sequence[int | Cut],
        inputs: int | Cut,
        biased: bool = False,
        order: list[int] | None = None,
        key: str = "",
    ) -> Matrix:
        """Stacks the modules, and may reorder the rows that it keeps.

        A second matrix from the same module needs a `key` of its own.
        """
        matrix = self._linear(at, modules, outputs, inputs, biased, order, key)
        if self.spec.mtp and at.startswith(self.spec.mtp.at):  # a drafter takes no adapter
            return matrix
        width, (columns,) = Cut.of(inputs)
        parts = tuple(
            Projection(at + module, (cut.size, width), tuple(cut.kept), tuple(order or ()), columns)
            for module, cut in _cuts_by_module(modules, outputs)
        )
        return self.placer.with_lora_slots(matrix, parts)

    def _linear(
        self,
        at: str,
        modules: tuple[str, ...],
        outputs: Sequence[int | Cut],
        inputs: int | Cut,
        biased: bool,
        order: list[int] | None,
        key: str,
    ) -> Matrix:
        names = tuple(at + module for module in modules)
        if len(runs := self._runs_of_one_format(names, inputs)) > 1 and not order:
            # An update whose modules are grouped otherwise must not fit these buffers.
            keys = [f"{at}({', '.join(modules[run])})" for run in runs]
            parts = tuple(
                self._linear(at, modules[run], outputs[run], inputs, biased, None, own_key)
                for run, own_key in zip(runs, keys, strict=True)
            )
            width = sum(part.outputs for part in parts)
            return Matrix(torch.empty(0), None, width, parts[0].inputs, parts=parts)
        source, read_bias = self.stacked(names, outputs, inputs, biased)

        def bias() -> Tensor:
            return read_bias()[order or slice(None)]

        source = source.reordered(order) if order else source
        has_bias = biased and self.adds_bias(inputs)
        return self.placer.matrix(names, [source], bias if has_bias else None, key)

    def _runs_of_one_format(self, modules: tuple[str, ...], inputs: int | Cut) -> list[slice]:
        """Splits modules into runs that can be one matrix, by their format, order and rules."""
        found, columns = list(map(self._weight_of, modules)), Cut.of(inputs).kept[0]
        starts = [0] + [
            n
            for n, (last, stored) in enumerate(pairwise(found), 1)
            if stored.format_of(columns) != last.format_of(columns)
            or not same_order(stored.order_of(columns), last.order_of(columns))
            or not self.placer.can_stack(modules[n - 1], modules[n])
        ]
        return [slice(*ends) for ends in pairwise([*starts, len(modules)])]

    def _weight_of(self, module: str) -> StoredTensor:
        return self._claimed.get(f"{module}.weight") or self.weights.peek(f"{module}.weight")

    def adds_bias(self, inputs: int | Cut) -> bool:
        """The ranks' products over split inputs are summed, so only one may add the bias."""
        return not (isinstance(inputs, Cut) and self.shard.rank)

    def stacked(
        self,
        modules: tuple[str, ...],
        outputs: Sequence[int | Cut],
        inputs: int | Cut,
        biased: bool,
    ) -> tuple[MatrixSource, Read]:
        """Gives the modules' weights as one source, and a function that reads their biases."""
        width, (columns,) = Cut.of(inputs)
        weights: list[MatrixSource] = []
        biases: list[tuple[StoredTensor, Cut]] = []
        for module, cut in _cuts_by_module(modules, outputs):
            transposed = self.spec.names.transposed and not self._weight_of(module).is_upright
            shape = (width, cut.size) if transposed else (cut.size, width)
            stored = self.claim(f"{module}.weight", *shape)
            weights += [MatrixSource.of(stored, rows, columns, transposed) for rows in cut.kept]
            if biased:
                biases.append((self.claim(f"{module}.bias", cut.size), cut))
        return MatrixSource.stack(weights), lambda: torch.cat([_kept(*each) for each in biases])


def _cuts_by_module(
    modules: tuple[str, ...], outputs: Sequence[int | Cut]
) -> list[tuple[str, Cut]]:
    """Pairs each module with its outputs. A lone module holds all of them, already stacked."""
    cuts = list(map(Cut.of, outputs))
    return list(zip(modules, cuts if modules[1:] else [Cut.end_to_end(cuts)], strict=True))


def _kept(stored: StoredTensor, cut: Cut) -> Tensor:
    values = stored.read()
    return torch.cat([values[rows.start : rows.stop] for rows in cut.kept])
