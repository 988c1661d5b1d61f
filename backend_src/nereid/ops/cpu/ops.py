"""The ops as calls to the C kernels. Weights and KV have the dtype's size; activations float32."""

from functools import cache

import torch
from torch import Tensor

from nereid.ops.cpu import low_rank as low_rank_layout
from nereid.ops.cpu.calls import (
    ACTIVATIONS,
    CHANNELS_PER_TASK,
    INT8,
    SCALE_TYPES,
    STATE_BLOCK,
    STEPS,
    STRIP,
    TYPES,
    Argument,
    Calls,
    Op,
    make_call,
)
from nereid.ops.cpu.memory import Arena
from nereid.ops.cpu.packing import SHORTS, as_shorts, lines_of, pack_codes, pack_floats
from nereid.ops.cpu.recording import Recorder, Recording, lengths_of
from nereid.ops.interface import (
    ARITHMETIC_OPS,
    PAGE_SIZE,
    Activation,
    Attention,
    Batch,
    Change,
    ClampedSwiglu,
    Convolution,
    Experts,
    Forward,
    LowRank,
    Matrix,
    Norm,
    Ops,
    Recurrence,
)
from nereid.ops.quantized import Format, Weight

try:
    from nereid.ops.cpu import _kernels
except ImportError:
    _BUILT = False
else:
    _BUILT = True

_FLOATS = Format(bits=0, group=0)


def instruction_sets() -> list[str]:
    """Gives the instruction sets that this processor can run, best first."""
    return _kernels.instruction_sets() if _BUILT else []


def obstacle(dtype: torch.dtype, instruction_set: str) -> str | None:
    """Why the kernels cannot serve this, if they cannot."""
    if not _BUILT:
        return "the CPU kernels were not built; install a C compiler, then install Nereid again"
    if dtype not in TYPES:
        return f"the CPU kernels take float32 and bfloat16, not {dtype}"
    if instruction_set not in ("auto", *instruction_sets()):
        return f"this processor can run only {', '.join(instruction_sets())}"
    return None


class CpuOps(Ops):
    kernels = (*ARITHMETIC_OPS, "add_low_rank")
    page_axis = 3

    def __init__(self, dtype: torch.dtype, instruction_set: str, threads: int) -> None:
        if instruction_set == "auto":
            instruction_set = instruction_sets()[0]
        description = f"{instruction_set} kernels, {threads} threads"
        super().__init__(description, torch.device("cpu"), dtype)
        self.instruction_set, self._target = instruction_set, (instruction_set, threads)
        # Some sets cannot multiply bfloat16, and are faster at 16-bit integers than at float32.
        in_shorts = dtype == torch.bfloat16 and _kernels.has_shorts(instruction_set)
        self._full = SHORTS if in_shorts else None
        self.is_faster_in_int8 = dtype != torch.float32  # float32 asks for unrounded inputs
        self._arena = Arena()
        self._recorder: Recorder | None = None

    def constant(self, values: Tensor, exact: bool = False) -> Tensor:
        return values.to(torch.float32, copy=True).contiguous()

    def blank(
        self, outputs: int, inputs: int, format: Format | None, count: int, bias: Tensor | None
    ) -> Matrix:
        if format:
            _format_arguments(format)  # now, as a recording may not make a tensor
        lines = lines_of(inputs, format or self._full, self.dtype)
        shape = count, -(-outputs // STRIP), lines, STRIP
        data = self._arena.empty(shape, torch.int32)
        order = (
            torch.empty(count, inputs, dtype=torch.int32) if format and format.reordered else None
        )
        return Matrix(data, bias, outputs, inputs, format=format, count=count, order=order)

    def fill(self, matrix: Matrix, index: int, first_row: int, block: Weight) -> None:
        strips = matrix.data[index, first_row // STRIP :][: -(-len(block) // STRIP)]
        assert matrix.format == (None if isinstance(block, Tensor) else block.format)
        if not isinstance(block, Tensor):
            pack_codes(strips, block)
            if matrix.order is not None and block.order is not None:
                matrix.order[index] = block.order
        elif self._full:
            pack_codes(strips, as_shorts(block.to(self.dtype)))
        else:
            pack_floats(strips, block, self.dtype)

    def read(self, matrix: Matrix, rows: Tensor) -> Tensor:
        padding = -matrix.outputs % STRIP  # after each weight
        return self.lookup(matrix, rows + rows // matrix.outputs * padding)

    def kv_cache(self, layers: int, pages: int, attention: Attention) -> Tensor:
        scale_bytes = 4 if self.int8_kv else 0
        page = PAGE_SIZE * (attention.head_dim + -attention.head_dim % STRIP + scale_bytes)
        shape = layers, 1 if attention.latent else 2, attention.kv_heads, pages, page
        return self._arena.empty(shape, torch.int8 if self.int8_kv else self.dtype)

    def state_cache(self, slots: int, owner: Convolution | Recurrence) -> Tensor:
        if isinstance(owner, Convolution):
            taps, channels = owner.weight.shape
            size = (taps - 1) * (channels + -channels % CHANNELS_PER_TASK)
        else:
            size = owner.heads * owner.key_dim * (owner.value_dim + -owner.value_dim % STATE_BLOCK)
        return self._arena.empty((slots, size), torch.float32)

    def move(self, cache: Tensor, attention: Attention, moves: list[tuple[int, int]]) -> None:
        sources, targets = torch.tensor(list(zip(*moves, strict=True)), dtype=torch.int32)
        self._call(
            Op.MOVE,
            None,
            self._empty(len(moves), 0),
            width=len(cache),
            indices=sources,
            slots=targets,
            layer_stride=cache.stride(0) * cache.itemsize,
            **self._cache_arguments(cache[0], attention),
        )

    def lookup(
        self, table: Matrix, ids: Tensor, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        out = self._empty(len(ids), table.inputs)
        own = self._matrix_arguments(table)
        return self._call(Op.LOOKUP, None, out, indices=ids, residual=residual, scale=scale, **own)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        """Copies rows bit for bit, so that later kernels can read int32 rows from the result."""
        return self._call(Op.SELECT, x, self._empty(len(rows), x.shape[1]), indices=rows)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return self._call(Op.COLUMNS, x, self._empty(len(x), stop - start), first_column=start)

    def scale(self, x: Tensor, factor: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._call(Op.SCALE, x, self._empty(*x.shape), weight=factor, residual=residual)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        out, how = self._empty(*x.shape), _activation_arguments(activation)
        return self._call(Op.GATE, x, out, gates=gates, gate_width=gates.shape[1], **how)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self._call(
            Op.NORM,
            x,
            self._empty(*x.shape),
            weight=norm.gain,
            bias=norm.bias,
            eps=norm.eps,
            centered=norm.centered,
            parts=norm.groups,
            residual=residual,
        )

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        out, first = self._empty(len(x), matrix.outputs), 0
        for part in matrix.parts or [matrix]:
            # Each writes its own columns.
            starts = {"out": out, "residual": residual}
            own = {k: v.data_ptr() + first * v.itemsize for k, v in starts.items() if v is not None}
            self._call(Op.LINEAR, x, out, **self._product_arguments(part, 1, 0) | own)
            first += part.outputs
        return out

    def blank_low_rank(
        self, inputs: int, widths: tuple[int, ...], slots: int, rank: int
    ) -> LowRank:
        return low_rank_layout.blank(inputs, widths, slots, rank, self.dtype, self._arena)

    def fill_low_rank(
        self, low_rank: LowRank, slot: int, part: int, down: Tensor, up: Tensor
    ) -> None:
        low_rank_layout.fill(low_rank, slot, part, down, up, self.dtype)

    def add_low_rank(self, product: Tensor, x: Tensor, low_rank: LowRank, slots: Tensor) -> Tensor:
        for arguments in low_rank_layout.call_arguments(low_rank):
            self._call(Op.LOW_RANK, x, product, slots=slots, **arguments)
        return product

    def per_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(x, matrix, matrix.count, x.shape[1] // matrix.count)

    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        rules = dict(vars(experts.routing))
        parts, (rows, width) = rules.pop("chosen"), x.shape
        choices, shares = self._empty(rows, parts), self._empty(rows, parts)
        self._call(Op.ROUTE, logits, shares, parts=parts, choices=choices, **rules)
        x = self._multiply(x, experts.mlp_in, parts, 0, choices=choices)
        x = self._activate(x, experts.activation, parts * experts.mlp_out.inputs, parts)
        x = self._multiply(x, experts.mlp_out, parts, experts.mlp_out.inputs, choices=choices)
        out = self._empty(rows, width)
        return self._call(Op.COMBINE, x, out, parts=parts, weight=shares, residual=residual)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return self._activate(x, activation, x.shape[1] // 2 if gated else x.shape[1], 1)

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: Tensor,
        batch: Batch,
        latents: Tensor | None = None,
    ) -> Tensor:
        layer = self._cache_arguments(cache, attention) | {
            "latents": latents,
            "heads": attention.heads,
            "rotary": attention.rotary,
            "rotated": None if attention.rotary is None else attention.rotary.shape[1],
            "scale": attention.scale,
            "window": attention.window,
            "softcap": attention.softcap,
            "slopes": attention.slopes,
            "sinks": attention.sinks,
            "query_scales": attention.query_scales,
            "shares_kv": attention.shares_kv,
        }
        for name in ("query_norm", "key_norm", "value_norm"):
            if norm := getattr(attention, name):
                layer |= {name: norm.gain, "eps": norm.eps}
        self._call(Op.STORE, qkv, qkv, indices=batch.positions, slots=batch.slots, **layer)
        out = self._empty(len(qkv), attention.heads * (attention.latent or attention.head_dim))
        return self._call(
            Op.ATTEND,
            qkv,
            out,
            rows=len(batch.spans),
            spans=batch.spans,
            pages=batch.pages,
            parents=batch.parents,
            ahead=batch.ahead if attention.sees_ahead else None,
            **layer,
        )

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        return self._call(
            Op.CONVOLVE,
            x,
            self._empty(*x.shape),
            weight=convolution.weight,
            bias=convolution.bias,
            taps=len(convolution.weight),
            **_activation_arguments("silu" if convolution.silu else "identity"),
            **_state_arguments(states, batch),
        )

    def recur(
        self, qkv: Tensor, steps: Tensor, recurrence: Recurrence, states: Tensor, batch: Batch
    ) -> Tensor:
        return self._call(
            Op.RECUR,
            qkv,
            self._empty(len(qkv), recurrence.heads * recurrence.value_dim),
            gates=steps,
            gate_width=steps.shape[1],
            heads=recurrence.heads,
            kv_heads=recurrence.key_heads,
            head_dim=recurrence.key_dim,
            value_dim=recurrence.value_dim,
            rates=recurrence.rates,
            bias=recurrence.step_bias,
            skip=recurrence.skip,
            **_state_arguments(states, batch),
        )

    def on_host(self, change: Change, x: Tensor) -> Tensor:
        if not self._recorder:
            return super().on_host(change, x)
        self._recorder.breaks.append((len(self._recorder.calls), change, x.data_ptr(), len(x)))
        return x

    def capture(self, forward: Forward) -> Forward:
        recordings: dict[bool, Recording] = {}  # a step without adapters leaves out their calls

        def replay(batch: Batch) -> list[Tensor]:
            recording = recordings.get(has_lora := batch.lora_slots is not None)
            if not recording or not recording.fits(batch):
                held = recording.capacity if recording else (64, 64, 512)
                sizes = zip(lengths_of(batch), held, strict=True)
                capacity = tuple(size if n <= size else 2 * n for n, size in sizes)
                recorder = Recorder(capacity, len(batch.others), has_lora)
                recording = recordings[has_lora] = self._record(forward, recorder)
            return recording.replay(batch, self._run)

        return replay

    def _record(self, forward: Forward, recorder: Recorder) -> Recording:
        self._recorder = recorder
        try:
            with recorder:
                results = forward(recorder.batch)
            return Recording(recorder, results)
        finally:
            self._recorder = None

    def _cache_arguments(self, cache: Tensor, attention: Attention) -> dict[str, Argument]:
        """Gives the arguments that describe one layer's cache, which need not be contiguous."""
        return {
            "type": INT8 if self.int8_kv else TYPES[self.dtype],
            "keys": cache[0].data_ptr(),
            "values": cache[-1].data_ptr(),
            "head_stride": cache.stride(1) * cache.itemsize,
            "page_stride": cache.stride(2) * cache.itemsize,
            "kv_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "latent": attention.latent,
        }

    def _matrix_arguments(self, matrix: Matrix) -> dict[str, Argument]:
        return _format_arguments(matrix.format or self._full or _FLOATS) | {
            "weight": matrix.data,
            "matrices": matrix.count,
            "outputs": matrix.outputs,
            "inputs": matrix.inputs,
            "int8_activations": self.int8_activations and matrix.format is not None,
        }

    def _product_arguments(self, matrix: Matrix, parts: int, step: int) -> dict[str, Argument]:
        own = {"bias": matrix.bias, "indices": matrix.order, "parts": parts, "part_step": step}
        return self._matrix_arguments(matrix) | own

    def _multiply(
        self, x: Tensor, matrix: Matrix, parts: int, step: int, **arguments: Argument
    ) -> Tensor:
        """Multiplies each of a row's `parts`, which begin `step` columns apart."""
        out = self._empty(x.shape[0], parts * (matrix.outputs + max(0, step - matrix.inputs)))
        own = self._product_arguments(matrix, parts, step)
        return self._call(Op.LINEAR, x, out, **own | arguments)

    def _activate(self, x: Tensor, activation: Activation, width: int, parts: int) -> Tensor:
        out = self._empty(len(x), width)
        return self._call(Op.ACTIVATE, x, out, parts=parts, **_activation_arguments(activation))

    def _empty(self, rows: int, width: int) -> Tensor:
        if self._recorder:
            return self._recorder.empty(rows, width)
        return torch.empty(rows, width, dtype=torch.float32)

    def _call(self, op: Op, x: Tensor | None, out: Tensor, /, **arguments: Argument) -> Tensor:
        common: dict[str, Argument] = {
            "op": op,
            "type": TYPES[self.dtype],
            "x": x,
            "width": None if x is None else x.shape[1],
            "out": out,
            "rows": out.shape[0],
            "out_width": out.shape[1],
        }
        call = make_call(common | arguments)
        if self._recorder:
            self._recorder.calls.append(call)
        else:
            self._run(call)
        return out

    def _run(self, calls: Calls | bytes) -> None:
        _kernels.run(calls, *self._target)


@cache
def _format_arguments(format: Format) -> dict[str, Argument]:
    """Gives a format's arguments. They are cached for good, as calls point to its levels."""
    widths = ((level if level >= 0 else ~level).bit_length() + 1 for level in format.levels)
    return {
        "levels": torch.tensor(format.levels, dtype=torch.int8) if format.levels else None,
        "bits": format.bits,
        "value_bits": max(widths, default=format.bits),
        "group": format.group,
        "has_offsets": format.has_offsets,
        "scale_type": SCALE_TYPES[format.scale_type],
        "is_float": format.is_float,
        "steps": STEPS.index(format.steps),
        "zero_points": format.zero_points,
    }


def _activation_arguments(activation: Activation) -> dict[str, Argument]:
    if isinstance(activation, ClampedSwiglu):
        return {"activation": ACTIVATIONS.index("clamped_swiglu"), **activation._asdict()}
    return {"activation": ACTIVATIONS.index(activation)}


def _state_arguments(states: Tensor, batch: Batch) -> dict[str, Argument]:
    spans, slots = batch.spans, batch.state_slots
    return {"rows": len(spans), "spans": spans, "states": states, "state_slots": slots}
