"""Runs one op of a model on its kernels and on the reference, with the same random inputs."""

import inspect
import itertools
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nereid.engine.runners.batches import make_batch
from nereid.engine.sequence import Segment, chain_state_slots
from nereid.ops.interface import PAGE_SIZE, RANK_UNIT, Attention, Batch, Matrix, Norm, Ops
from nereid.ops.reference import ReferenceOps
from nereid.ops.state_slots import NO_SLOT, ZERO_STATE

Arguments = dict[str, Any]
Results = Iterator[tuple[Tensor, Tensor]]  # the kernel's and the reference's, for each step

# How many new tokens two sequences have in four steps. The totals exercise each size of tile that
# the kernels use, and the path for a single row.
STEPS = [(131, 5), (1, 1), (36, 4), (1,)]
TREE = [-1, 0, 0, 2]  # the draft's parents, in the second sequence's last step
PAGES_EACH = 1 + sum(step[0] for step in STEPS) // PAGE_SIZE
# Only this many outputs of a product are compared: a whole head in float32 would take gigabytes.
SAMPLED_OUTPUTS = 256
ACTIVATIONS = ("x", "gates", "qkv", "latents", "steps")  # the arguments that have the batch's rows


class Float32Reference(ReferenceOps):
    """Plain torch in float32, on the weights as other ops hold them."""

    def __init__(self, holder: Ops) -> None:
        super().__init__(holder.device, torch.float32)
        self._holder = holder

    def unpack(self, matrix: Matrix, rows: Tensor | slice = slice(None)) -> Tensor:
        every = torch.arange(matrix.count * matrix.outputs, dtype=torch.int32, device=self.device)
        return self._holder.read(matrix, every[rows]).float()

    def some_outputs(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Computes only the outputs of `linear` that `sampled` picks."""
        if matrix.parts:
            return torch.cat([self.some_outputs(x, part) for part in matrix.parts], 1)
        rows = sampled(matrix).to(self.device)
        x = x if matrix.order is None else x.index_select(1, matrix.order[0])
        product = x @ self.unpack(matrix, rows).T
        return product if matrix.bias is None else product + matrix.bias[rows]


class KernelComparison:
    def __init__(self, ops: Ops, context_length: int) -> None:
        self._ops, self._reference = ops, Float32Reference(ops)
        self._random = torch.Generator().manual_seed(0)
        self._batches = list(_batches(ops.device, context_length))
        self.dtype = ops.constant(torch.zeros(1)).dtype  # of activations

    def error(self, op: str, arguments: Arguments) -> float:
        """The op's relative error, on random inputs with the sizes of a real call's arguments."""
        return _worst_row(self._results(op, arguments))

    def low_rank_error(self, inputs: int, widths: tuple[int, ...]) -> float:
        """The error of `add_low_rank`, on rows that take one of two random adapters, or none."""
        both = self._ops, self._reference
        held = [ops.blank_low_rank(inputs, widths, 2, 2 * RANK_UNIT) for ops in both]
        for slot, (part, width) in itertools.product(range(2), enumerate(widths)):
            rank = (1 + slot) * RANK_UNIT
            down, up = self._noise(rank, inputs) / inputs**0.5, self._noise(width, rank) / rank**0.5
            for ops, low_rank in zip(both, held, strict=True):
                ops.fill_low_rank(low_rank, slot, part, down, up)

        def results(rows: int) -> tuple[Tensor, Tensor]:
            product, x = self._noise(rows, sum(widths)), self._noise(rows, inputs)
            slots = torch.tensor([1, NO_SLOT, 0] * rows, dtype=torch.int32)[:rows, None].to(
                x.device
            )
            expected = both[1].add_low_rank(_in_float32(product), x.float(), held[1], slots)
            return both[0].add_low_rank(product, x, held[0], slots), expected

        return _worst_row(results(sum(step)) for step in STEPS)

    def _results(self, op: str, arguments: Arguments) -> Results:
        if "attention" in arguments:
            arguments = arguments | {"attention": _with_soft_scores(arguments["attention"])}
        own = arguments | self._caches(self._ops, arguments)
        plain = {name: _in_float32(value) for name, value in arguments.items()}
        plain |= self._caches(self._reference, arguments)
        has_residual = plain.pop("residual", None) is not None
        for batch in self._batches:
            inputs = self._inputs(arguments, batch)
            if "attention" in arguments and arguments["attention"].shares_kv:
                self._store_shared(own, plain, batch)
            given = plain | {name: _in_float32(value) for name, value in inputs.items()}
            columns: Tensor | slice = slice(None)
            if op == "linear":
                columns, expected = sampled(own["matrix"]), self._reference.some_outputs(**given)
            else:
                expected = getattr(self._reference, op)(**given)
            if has_residual:  # no larger than the result, whose faults it would hide
                noise = self._noise(len(batch.tokens), arguments["residual"].shape[1])
                inputs["residual"] = (noise * expected.abs().mean()).to(self.dtype)
                expected = expected + inputs["residual"][:, columns]
            yield getattr(self._ops, op)(**own | inputs)[:, columns], expected

    def _inputs(self, arguments: Arguments, batch: Batch) -> Arguments:
        rows = len(batch.tokens)
        inputs: Arguments = {
            name: self._noise(rows, arguments[name].shape[1])
            for name in ACTIVATIONS
            if arguments.get(name) is not None
        }
        if "logits" in arguments:  # with two routings, the reference dequantizes few experts
            inputs["logits"] = self._two_routings(rows, arguments["logits"].shape[1])
        return inputs | ({"batch": batch} if "batch" in arguments else {})

    def _two_routings(self, rows: int, experts: int) -> Tensor:
        ranks = torch.randperm(experts, generator=self._random) / experts
        both = torch.stack([ranks, ranks.roll(1)]).to(self._ops.device, self.dtype)
        return both.repeat(rows, 1)[:rows]

    def _caches(self, ops: Ops, arguments: Arguments) -> Arguments:
        if "cache" in arguments:
            return {"cache": ops.kv_cache(1, 2 * PAGES_EACH, arguments["attention"])[0]}
        if "states" in arguments:
            owner = arguments.get("convolution") or arguments["recurrence"]
            return {"states": ops.state_cache(3, owner)}
        return {}

    def _store_shared(self, own: Arguments, plain: Arguments, batch: Batch) -> None:
        """Stands in for the earlier layer whose keys and values this one reads."""
        layer = own["attention"]
        qkv = self._noise(len(batch.tokens), (layer.heads + 2 * layer.kv_heads) * layer.head_dim)
        for ops, given, x in (self._reference, plain, _in_float32(qkv)), (self._ops, own, qkv):
            writer = replace(given["attention"], shares_kv=False)
            ops.attend(x, writer, given["cache"], batch)

    def _noise(self, rows: int, width: int) -> Tensor:
        return torch.randn(rows, width, generator=self._random).to(self._ops.device, self.dtype)


def named(op: str, *args: Any, **kwargs: Any) -> Arguments:
    """The arguments of a call of that op, by their names in `Ops`."""
    arguments = inspect.signature(getattr(Ops, op)).bind(None, *args, **kwargs).arguments
    return {name: value for name, value in arguments.items() if name != "self"}


def sampled(matrix: Matrix) -> Tensor:
    """The indices of evenly spaced outputs of a matrix, including its first and last."""
    if matrix.parts:
        starts = torch.tensor([0, *(part.outputs for part in matrix.parts)]).cumsum(0)
        return torch.cat([sampled(part) + starts[n] for n, part in enumerate(matrix.parts)])
    count = min(matrix.outputs, SAMPLED_OUTPUTS)
    return torch.linspace(0, matrix.outputs - 1, count, dtype=torch.float64).round().long()


def _worst_row(results: Results) -> float:
    """The largest error of a row, relative to its own norm or the mean norm if that is larger."""
    actual, expected = (torch.cat(each).float().cpu() for each in zip(*results, strict=True))
    lengths = expected.norm(dim=1)
    errors = (actual - expected).norm(dim=1) / lengths.clamp(min=float(lengths.mean()) + 1e-20)
    return float(errors.max())


def _batches(device: torch.device, context_length: int) -> Iterator[Batch]:
    cached = [0, 0]
    for step in STEPS:
        segments = []
        for index, rows in enumerate(step):
            pages = [*range(index, 2 * PAGES_EACH, 2)]
            parents = TREE if rows == len(TREE) else []
            segment = Segment(pages, cached[index], [0] * rows, 1, parents)
            read = index if cached[index] else ZERO_STATE
            segment.state_slots = chain_state_slots(rows, read, index)
            segments.append(segment)
            cached[index] += rows
        batch = make_batch(segments, device)
        yield batch._replace(positions=batch.positions % context_length)


def _with_soft_scores(attention: Attention) -> Attention:
    """Rescales attention so that its scores are near 1.

    On random inputs a model's own scale may make the softmax so sharp that rounding decides it.
    """

    def bounded(norm: Norm | None) -> Norm | None:
        return norm and replace(norm, gain=norm.gain.clamp(-1, 1))

    query_norm, key_norm = bounded(attention.query_norm), bounded(attention.key_norm)
    scale = attention.head_dim**-0.5
    return replace(attention, scale=scale, query_norm=query_norm, key_norm=key_norm)


def _in_float32(value: Any) -> Any:
    """Copies an argument to float32, as a kernel may overwrite it. Weights stay as they are."""
    if isinstance(value, Tensor):
        return value.to(torch.float32, copy=True) if value.is_floating_point() else value
    if isinstance(value, Matrix):
        parts = tuple(map(_in_float32, value.parts))
        return replace(value, bias=_in_float32(value.bias), parts=parts)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{f.name: _in_float32(getattr(value, f.name)) for f in fields(value)}
        )
    return value
