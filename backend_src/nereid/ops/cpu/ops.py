"""The ops as calls to the C kernels. Weights and KV have the dtype's size; activations float32."""

import torch
from torch import Tensor

from nereid.errors import StartupError
from nereid.ops.cpu.calls import (
    ACTIVATIONS,
    INT8,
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
    PAGE_SIZE,
    Activation,
    Attention,
    Batch,
    Change,
    Experts,
    Forward,
    Matrix,
    Norm,
    Ops,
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
    """Those that can run here, best first."""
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
    def __init__(self, dtype: torch.dtype, instruction_set: str, threads: int) -> None:
        if instruction_set == "auto":
            instruction_set = instruction_sets()[0]
        description = f"{instruction_set} kernels, {threads} threads"
        super().__init__(description, torch.device("cpu"), dtype)
        self._target = (instruction_set, threads)
        # AVX2 cannot multiply bfloat16, and is faster at 16-bit integers than at float32.
        self._full = SHORTS if (instruction_set, dtype) == ("avx2", torch.bfloat16) else None
        self._arena = Arena()
        self._recorder: Recorder | None = None

    def constant(self, values: Tensor, exact: bool = False) -> Tensor:
        return values.to(torch.float32, copy=True).contiguous()

    def blank(
        self, outputs: int, inputs: int, format: Format | None, count: int, bias: Tensor | None
    ) -> Matrix:
        if format and format.is_float:
            raise StartupError("the CPU has no fp8 arithmetic; use int8, which is the same size")
        lines = lines_of(inputs, format or self._full, self.dtype)
        shape = count, -(-outputs // STRIP), lines, STRIP
        data = self._arena.empty(shape, torch.int32)
        return Matrix(data, bias, outputs, inputs, format=format, count=count)

    def fill(self, matrix: Matrix, index: int, first_row: int, block: Weight) -> None:
        strips = matrix.data[index, first_row // STRIP :][: -(-len(block) // STRIP)]
        assert matrix.format == (None if isinstance(block, Tensor) else block.format)
        if not isinstance(block, Tensor):
            pack_codes(strips, block)
        elif self._full:
            pack_codes(strips, as_shorts(block.to(self.dtype)))
        else:
            pack_floats(strips, block, self.dtype)

    def kv_cache(self, layers: int, pages: int, attention: Attention) -> Tensor:
        scale_bytes = 4 if self.int8_kv else 0
        page = PAGE_SIZE * (attention.head_dim + -attention.head_dim % STRIP + scale_bytes)
        shape = layers, 1 if attention.latent else 2, attention.kv_heads, pages, page
        return self._arena.empty(shape, torch.int8 if self.int8_kv else self.dtype)

    def move(self, cache: Tensor, attention: Attention, moves: list[tuple[int, int]]) -> None:
        sources, targets = torch.tensor(list(zip(*moves, strict=True)), dtype=torch.int32)
        self._call(
            Op.MOVE,
            None,
            cache,
            rows=len(moves),
            width=len(cache),
            type=self._cache_type,
            keys=cache,
            indices=sources,
            slots=targets,
            page_count=cache.shape[3],
            kv_heads=attention.kv_heads,
            head_dim=attention.head_dim,
            latent=attention.latent,
        )

    def lookup(
        self, table: Matrix, ids: Tensor, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        out = self._empty(len(ids), table.inputs)
        return self._call(
            Op.LOOKUP, None, out, indices=ids, residual=residual, scale=scale, **self._about(table)
        )

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return self._call(Op.SELECT, x, self._empty(len(rows), x.shape[1]), indices=rows)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self._call(
            Op.NORM,
            x,
            self._empty(*x.shape),
            weight=norm.gain,
            bias=norm.bias,
            eps=norm.eps,
            centered=norm.centered,
            residual=residual,
        )

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        return self._multiply(x, matrix, 1, 0, bias=matrix.bias, residual=residual)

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
        x = self._activate(x, experts.activation, x.shape[1] // 2, parts)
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
        layer: dict[str, Argument] = {
            "type": self._cache_type,
            "keys": cache[0],
            "values": cache[-1],
            "latents": latents,
            "page_count": cache.shape[2],
            "heads": attention.heads,
            "kv_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "rotary": attention.rotary,
            "rotated": None if attention.rotary is None else attention.rotary.shape[1],
            "scale": attention.scale,
            "window": attention.window,
            "softcap": attention.softcap,
            "slopes": attention.slopes,
            "latent": attention.latent,
        }
        for name, norm in [("query_norm", attention.query_norm), ("key_norm", attention.key_norm)]:
            if norm:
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
            **layer,
        )

    def on_host(self, change: Change, x: Tensor) -> Tensor:
        if not self._recorder:
            return super().on_host(change, x)
        self._recorder.breaks.append((len(self._recorder.calls), change, x.data_ptr(), len(x)))
        return x

    def capture(self, forward: Forward) -> Forward:
        recording: Recording | None = None

        def replay(batch: Batch) -> list[Tensor]:
            nonlocal recording
            if not recording or not recording.fits(batch):
                held = recording.capacity if recording else (64, 64, 512)
                sizes = zip(lengths_of(batch), held, strict=True)
                capacity = tuple(size if n <= size else 2 * n for n, size in sizes)
                recording = self._record(forward, Recorder(capacity, len(batch.others)))
            return recording.replay(batch, self._run)

        return replay

    def _record(self, forward: Forward, recorder: Recorder) -> Recording:
        self._recorder = recorder
        try:
            return Recording(recorder, forward(recorder.batch))
        finally:
            self._recorder = None

    @property
    def _cache_type(self) -> int:
        return INT8 if self.int8_kv else TYPES[self.dtype]

    def _about(self, matrix: Matrix) -> dict[str, Argument]:
        format = matrix.format or self._full or _FLOATS
        return {
            "weight": matrix.data,
            "matrices": matrix.count,
            "outputs": matrix.outputs,
            "inputs": matrix.inputs,
            "int8_activations": self.int8_activations and matrix.format is not None,
            "bits": format.bits,
            "group": format.group,
            "has_offsets": format.has_offsets,
            "wide_scales": format.wide_scales,
        }

    def _multiply(
        self, x: Tensor, matrix: Matrix, parts: int, step: int, **arguments: Argument
    ) -> Tensor:
        """A row's parts begin `step` columns apart."""
        out = self._empty(x.shape[0], parts * (matrix.outputs + max(0, step - matrix.inputs)))
        arguments |= self._about(matrix)
        return self._call(Op.LINEAR, x, out, parts=parts, part_step=step, **arguments)

    def _activate(self, x: Tensor, activation: Activation, width: int, parts: int) -> Tensor:
        out = self._empty(len(x), width)
        return self._call(Op.ACTIVATE, x, out, activation=ACTIVATIONS[activation], parts=parts)

    def _empty(self, rows: int, width: int) -> Tensor:
        if self._recorder:
            return self._recorder.empty(rows, width)
        return torch.empty(rows, width, dtype=torch.float32)

    def _call(self, op: Op, x: Tensor | None, out: Tensor, **arguments: Argument) -> Tensor:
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
