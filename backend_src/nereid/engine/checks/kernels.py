"""Finds each distinct call that a model makes to its kernels, and compares it with plain torch."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nereid.devices.findings import Finding
from nereid.engine.checks.comparison import Arguments, KernelComparison, named
from nereid.engine.checks.sampling import check_sampling
from nereid.engine.runners.batches import make_batch
from nereid.engine.runners.images import first_image_position
from nereid.engine.sequence import Segment, chain_state_slots
from nereid.model.network import Network
from nereid.model.spec import DecoderSpec
from nereid.ops.interface import ARITHMETIC_OPS, Batch, ClampedSwiglu, Ops
from nereid.ops.state_slots import ZERO_STATE

# The limits on a row's relative error. Rounding to fp8, the coarsest, costs about 0.03.
TOLERANCE, FLOAT32_TOLERANCE = 0.08, 0.002


def check_kernels(network: Network, all_ops: Iterable[Ops]) -> dict[Ops, list[Finding]]:
    """The findings for each of the ops that the network runs on, if they have kernels."""
    recorders = [KernelCallRecorder(ops) for ops in all_ops if ops.kernels]
    if recorders:
        _trace(network, recorders)
    return {recorder.ops: list(recorder.findings(network.spec)) for recorder in recorders}


class KernelCallRecorder:
    """Notes the calls to the kernels of one set of ops, and answers them with zeros."""

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self._calls: dict[Hashable, tuple[str, Arguments]] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        methods = [op for op in self.ops.kernels if op in ARITHMETIC_OPS]
        vars(self.ops).update({op: partial(self._note, op) for op in methods})
        try:
            yield
        finally:
            for op in methods:
                delattr(self.ops, op)

    def findings(self, spec: DecoderSpec) -> Iterator[Finding]:
        ops, comparison = self.ops, KernelComparison(self.ops, spec.context_length)
        is_exact = ops.dtype == torch.float32 and not (ops.int8_kv or ops.int8_activations)
        tolerance = FLOAT32_TOLERANCE if is_exact else TOLERANCE
        for op, arguments in self._calls.values():
            inputs = _input(arguments).shape[1]
            sizes = f"{inputs} to {_width(op, arguments)}"
            yield Finding.of(op, sizes, partial(comparison.error, op, arguments), tolerance)
            if (
                op == "linear"
                and "add_low_rank" in ops.kernels
                and (held := arguments["matrix"].low_rank)
            ):
                error = partial(comparison.low_rank_error, inputs, held.widths)
                yield Finding.of("add_low_rank", sizes, error, tolerance)
        if "sampling" in ops.kernels:
            yield check_sampling(ops, spec.vocab_size)

    def _note(self, op: str, *args: Any, **kwargs: Any) -> Tensor:
        arguments = named(op, *args, **kwargs)
        self._calls.setdefault((op, *map(_kind, arguments.items())), (op, arguments))
        x = _input(arguments)
        return x.new_zeros(len(x), _width(op, arguments))


def _trace(network: Network, recorders: list[KernelCallRecorder]) -> None:
    """Runs a prompt and a decoding step, since rules may put a matrix elsewhere for either."""
    cache, tables = network.make_cache(1, 1), len(network.spec.cache.windows)
    with ExitStack() as stack:
        for recorder in recorders:
            stack.enter_context(recorder.listening())
        for rows in (2, 1):
            segment = Segment([0], 0, [0] * rows, rows, more_pages=[[0]] * (tables - 1))
            segment.state_slots = chain_state_slots(rows, ZERO_STATE)
            batch = make_batch([segment], network.ops.device, first_image_position(network))
            network.logits(network.forward(batch, cache)[0])


def _kind(value: Any) -> Hashable:
    """What a kernel may be compiled for or branch on: everything but values and counts of rows."""
    if isinstance(value, Batch):
        return None
    if isinstance(value, Tensor):
        return value.shape[1:], value.dtype
    if is_dataclass(value):
        return tuple(_kind(getattr(value, field.name)) for field in fields(value))
    return tuple(map(_kind, value)) if isinstance(value, tuple) else value


def _input(arguments: Arguments) -> Tensor:
    first: Tensor = next(iter(arguments.values()))
    return first


def _width(op: str, arguments: Arguments) -> int:
    """The number of columns in the op's result."""
    width = _input(arguments).shape[1]
    match op:
        case "linear":
            width = arguments["matrix"].outputs
        case "per_head":
            matrix = arguments["matrix"]
            width += matrix.count * (matrix.outputs - matrix.inputs)
        case "activate":
            width //= 1 + (arguments["gated"] or isinstance(arguments["activation"], ClampedSwiglu))
        case "attend":
            attention = arguments["attention"]
            width = attention.heads * (attention.latent or attention.head_dim)
        case "recur":
            width = arguments["recurrence"].heads * arguments["recurrence"].value_dim
    return width
