"""The ops in plain torch. They run on any torch device and define what the tuned ones must do."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nereid.ops.attention import (
    distances_of,
    joined,
    rotate,
    scores,
    seeing_ahead,
    softmax,
    visible,
    weighted,
)
from nereid.ops.interface import (
    PAGE_SIZE,
    Activation,
    Attention,
    Batch,
    ClampedSwiglu,
    Convolution,
    Experts,
    LowRank,
    Matrix,
    Norm,
    Ops,
    Recurrence,
)
from nereid.ops.quantized import Format, Quantized, Weight
from nereid.ops.recurrence import RecurrenceTerms, convolved, recur_once, scan, terms_of
from nereid.ops.rounding import fp8_product, from_bytes, through_int8, to_bytes
from nereid.ops.routing import route
from nereid.ops.stored_rows import CodedMatrix, blank_codes, decode, fill_codes

GATHERED_ADAPTER_WEIGHTS = 1 << 24  # at once
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


class ReferenceOps(Ops):
    name = "reference ops"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(self.name, device, dtype)
        is_gpu = device.type == "cuda" and torch.cuda.is_available()
        has_fp8 = is_gpu and torch.cuda.get_device_capability(device) >= (8, 9)
        self.multiplies_fp8 = has_fp8 and dtype != torch.float32  # float32 is never rounded
        self._codebooks: dict[tuple[int, ...], Tensor] = {}

    def constant(self, values: Tensor, exact: bool = False) -> Tensor:
        # A copy, so that nothing stays mapped to a checkpoint file that may be replaced.
        return values.to(self.device, torch.float32 if exact else self.dtype, copy=True)

    def blank(
        self, outputs: int, inputs: int, format: Format | None, count: int, bias: Tensor | None
    ) -> Matrix:
        if format is None:
            data = torch.empty(count * outputs, inputs, device=self.device, dtype=self.dtype)
            return Matrix(data, bias, outputs, inputs, count=count)
        if format.levels and format.levels not in self._codebooks:
            # Now, since a graph's capture may not copy from the host.
            self._codebooks[format.levels] = self.constant(torch.tensor(format.levels), exact=True)
        return blank_codes(outputs, inputs, format, count, bias, self.device)

    def fill(self, matrix: Matrix, index: int, first_row: int, block: Weight) -> None:
        first_row += index * matrix.outputs
        rows = slice(first_row, first_row + len(block))
        if isinstance(block, Quantized):
            fill_codes(matrix, index, rows, block)
        else:
            matrix.data[rows] = block

    def unpack(self, matrix: Matrix, rows: Tensor | slice = slice(None)) -> Tensor:
        """Decodes these rows of a matrix's stacked weights. The columns follow its `order`."""

        def pick(whole: Tensor) -> Tensor:
            return whole[rows] if isinstance(rows, slice) else whole.index_select(0, rows)

        if not (isinstance(matrix, CodedMatrix) and matrix.format):
            return pick(matrix.data)
        return decode(matrix, pick, self._codebooks.get(matrix.format.levels)).to(self.dtype)

    def takes_int8(self, matrix: Matrix) -> bool:
        """Whether a product with this matrix rounds its inputs to int8.

        It does not if each weight of a stack has its own order, since they share those inputs.
        """
        format = matrix.format
        if format is None or format.is_float or (format.reordered and matrix.count > 1):
            return False
        return self.int8_activations

    def takes_fp8(self, matrix: Matrix) -> bool:
        """Whether `linear` rounds its inputs to fp8 for this matrix."""
        is_fp8 = matrix.format is not None and matrix.format.is_float and not matrix.format.group
        return is_fp8 and self.multiplies_fp8 and matrix.inputs % 16 == matrix.outputs % 16 == 0

    def rounded(self, x: Tensor, matrix: Matrix) -> Tensor:
        return through_int8(x) if self.takes_int8(matrix) else x

    @property
    def kv_dtype(self) -> torch.dtype:
        return torch.int8 if self.int8_kv else self.dtype

    def slot_shape(self, attention: Attention) -> torch.Size:
        """[sides, kv heads, width]. In int8, a head ends with one more byte: see `to_bytes`."""
        sides = 1 if attention.latent else 2
        return torch.Size([sides, attention.kv_heads, attention.head_dim + self.int8_kv])

    def kv_cache(self, layers: int, pages: int, attention: Attention) -> Tensor:
        sides, *heads = self.slot_shape(attention)
        shape = (layers, sides, pages, PAGE_SIZE, *heads)
        return torch.empty(shape, device=self.device, dtype=self.kv_dtype)

    def write_slots(self, cache: Tensor, slots: Tensor, new: Tensor) -> None:
        """Stores [sides, rows, kv heads, width] in a layer's cache, each row in its slot."""
        cache[:, slots // PAGE_SIZE, slots % PAGE_SIZE] = new

    def read_pages(self, cache: Tensor, attention: Attention, pages: Tensor) -> Tensor:
        """These pages of a layer's cache, as [sides, slots, kv heads, width]."""
        return cache.index_select(1, pages).flatten(1, 2)

    def state_cache(self, slots: int, owner: Convolution | Recurrence) -> Tensor:
        if isinstance(owner, Convolution):
            shape = len(owner.weight) - 1, *owner.weight.shape[1:]
        else:
            shape = owner.heads, owner.key_dim, owner.value_dim
        return torch.empty(slots, *shape, device=self.device, dtype=torch.float32)

    def keys_and_values(self, cached: Tensor, attention: Attention) -> tuple[Tensor, Tensor]:
        """Decodes a part of a layer's cache, which has its first and last axes whole."""
        if self.int8_kv:
            cached = from_bytes(cached).to(self.dtype)
        return cached[0], cached[0, ..., : attention.latent] if attention.latent else cached[1]

    def move(self, cache: Tensor, attention: Attention, moves: list[tuple[int, int]]) -> None:
        slots = torch.tensor(moves).to(self.device, non_blocking=True).T
        pages, offsets = slots // PAGE_SIZE, slots % PAGE_SIZE
        cache[:, :, pages[1], offsets[1]] = cache[:, :, pages[0], offsets[0]]

    def lookup(
        self, table: Matrix, ids: Tensor, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        rows = self.unpack(table, ids) if table.format else F.embedding(ids, table.data)
        rows = rows if scale == 1 else rows * scale
        return rows if residual is None else rows + residual

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return F.pad(x, (-start, stop - x.shape[1]))

    def scale(self, x: Tensor, factor: Tensor, residual: Tensor | None = None) -> Tensor:
        scaled = (x * factor).to(x.dtype)
        return scaled if residual is None else residual + scaled

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return x * self.activate(gates, activation, gated=False)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        if residual is not None:
            return residual + self.norm(x, norm)
        if norm.centered:
            return F.layer_norm(x, x.shape[-1:], norm.gain, norm.bias, norm.eps)
        groups = torch.unflatten(x.float(), -1, (norm.groups, -1))
        normed = F.rms_norm(groups, groups.shape[-1:], eps=norm.eps).flatten(-2)
        return normed.to(x.dtype) * norm.gain

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if matrix.parts:
            product = torch.cat([self.linear(x, part) for part in matrix.parts], 1)
        elif self.takes_fp8(matrix):
            product = fp8_product(x, matrix)
        else:
            x = x if matrix.order is None else x.index_select(1, matrix.order[0])
            product = F.linear(self.rounded(x, matrix), self.unpack(matrix), matrix.bias)
        return product if residual is None else product + residual

    def blank_low_rank(
        self, inputs: int, widths: tuple[int, ...], slots: int, rank: int
    ) -> LowRank:
        """Allocates the slots as zeros, which is what must lie past an adapter's rank."""
        zeros = partial(torch.zeros, device=self.device, dtype=self.dtype)
        down, up = zeros(slots, len(widths), rank, inputs), zeros(slots, rank, sum(widths))
        return LowRank(down, up, zeros(len(widths), slots, dtype=torch.int32), widths)

    def fill_low_rank(
        self, low_rank: LowRank, slot: int, part: int, down: Tensor, up: Tensor
    ) -> None:
        rooms = low_rank.down[slot, part], low_rank.by_part(low_rank.up[slot])[part]
        for room, weight in zip(rooms, (down, up.T), strict=True):
            room.zero_()[: len(weight)] = weight.to(self.dtype)
        low_rank.ranks[part, slot].fill_(len(down))

    def add_low_rank(self, product: Tensor, x: Tensor, low_rank: LowRank, slots: Tensor) -> Tensor:
        def term(x: Tensor, slots: Tensor) -> Tensor:
            down, up = (each.index_select(0, slots) for each in (low_rank.down, low_rank.up))
            narrow = (x[:, None, None] @ down.mT).unbind(1)
            ups = low_rank.by_part(up)
            return torch.cat([own @ up for own, up in zip(narrow, ups, strict=True)], 2)[:, 0]

        slot_weights = low_rank.down[0].numel() + low_rank.up[0].numel()
        step = max(1, GATHERED_ADAPTER_WEIGHTS // slot_weights)
        terms = map(term, torch.split(x, step), torch.split(slots[:, 0].clamp(min=0), step))
        return torch.where(slots < 0, product, product + torch.cat(list(terms)))

    def per_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        heads = torch.unflatten(x, 1, (matrix.count, -1))
        weights = self.unpack(matrix).view(matrix.count, matrix.outputs, matrix.inputs)
        inputs = self.rounded(heads[..., : matrix.inputs], matrix)
        if matrix.order is not None:
            inputs = inputs.gather(-1, matrix.order.long().expand_as(inputs))
        products = torch.einsum("rhi,hoi->rho", inputs, weights)
        return torch.cat([products, heads[..., matrix.inputs :]], -1).flatten(1)

    def experts(
        self, x: Tensor, logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        ids, shares = route(logits, experts.routing)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in sorted(set(ids.flatten().tolist())):
            rows, places = torch.where(ids == expert)
            result = self.expert_mlp(x[rows], experts, expert)
            total.index_add_(0, rows, result * shares[rows, places, None])
        return total.to(x.dtype) if residual is None else residual + total.to(x.dtype)

    def expert_mlp(self, x: Tensor, experts: Experts, chosen: int | Tensor) -> Tensor:
        """Takes rows through one expert, or each of a stack of tiles through its own."""
        x = self._expert_product(x, experts.mlp_in, chosen)
        x = self.activate(x, experts.activation, experts.gated)
        return self._expert_product(x, experts.mlp_out, chosen)

    def _expert_product(self, x: Tensor, matrix: Matrix, chosen: int | Tensor) -> Tensor:
        size, stack = matrix.outputs, x.shape[:-2]
        rows: Tensor | slice
        if isinstance(chosen, int):
            rows = slice(chosen * size, (chosen + 1) * size)
        else:
            rows = (chosen[:, None] * size + torch.arange(size, device=self.device)).flatten()
        if matrix.order is not None:
            x = x.gather(-1, matrix.order[chosen].long().unsqueeze(-2).expand_as(x))
        product = self.rounded(x, matrix) @ self.unpack(matrix, rows).view(*stack, size, -1).mT
        return product if matrix.bias is None else product + matrix.bias[rows].view(*stack, 1, -1)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if isinstance(activation, ClampedSwiglu):
            (gate, up), (alpha, limit) = x.chunk(2, dim=-1), activation
            gate = gate.clamp(max=limit)
            return (up.clamp(-limit, limit) + 1) * (gate * (gate * alpha).sigmoid())
        if gated:
            gate, up = x.chunk(2, dim=-1)
            return self.activate(gate, activation, gated=False) * up
        return ACTIVATIONS[activation](x)

    def convolve(self, x: Tensor, convolution: Convolution, states: Tensor, batch: Batch) -> Tensor:
        def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
            window = torch.cat([state, x[row, None].float()])
            return window[1:], convolved(window, convolution)

        assert batch.state_slots is not None
        return scan(states, batch.state_slots, advance).to(x.dtype)

    def recur(
        self, qkv: Tensor, steps: Tensor, recurrence: Recurrence, states: Tensor, batch: Batch
    ) -> Tensor:
        def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
            return recur_once(state, RecurrenceTerms(*(term[row] for term in terms)), recurrence)

        assert batch.state_slots is not None
        terms = terms_of(qkv, steps, recurrence)
        return scan(states, batch.state_slots, advance).flatten(1).to(qkv.dtype)

    def attend(
        self,
        qkv: Tensor,
        attention: Attention,
        cache: Tensor,
        batch: Batch,
        latents: Tensor | None = None,
    ) -> Tensor:
        queries = self.store(joined(qkv, latents), attention, cache, batch)
        attended = []
        for first_row, rows, cached, first_page, trunk, first_parent in batch.spans.tolist():
            length = cached + rows
            pages = batch.pages[first_page : first_page + -(-length // PAGE_SIZE)]
            context = self.read_pages(cache, attention, pages)[:, :length].transpose(1, 2)
            keys, values = self.keys_and_values(context[:, None], attention)
            parents = batch.parents[first_parent : first_parent + length - trunk].tolist()
            distances = distances_of(cached, trunk, parents).to(self.device)
            if attention.sees_ahead and batch.ahead is not None:
                own_slots = torch.arange(cached, length, device=self.device)[:, None]
                ahead = batch.ahead[first_row : first_row + rows, None]
                distances = seeing_ahead(distances, own_slots, ahead)
            own = queries[None, first_row : first_row + rows].transpose(1, 2)
            result = self.mix(own, keys, values, distances[None], attention)
            attended.append(result[0].transpose(0, 1).flatten(1))
        return torch.cat(attended)

    def store(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
        """Caches the keys and values, and gives the queries: [rows, heads, head_dim]."""
        heads = qkv.view(len(qkv), -1, attention.head_dim)
        queries = self._position(
            heads[:, : attention.heads], attention.query_norm, attention, batch
        )
        if attention.query_scales is not None:
            scales = attention.query_scales.index_select(0, batch.positions)
            queries = (queries * scales[:, None, None]).to(queries.dtype)
        if attention.shares_kv:
            return queries
        keys, *values = torch.split(heads[:, attention.heads :], attention.kv_heads, 1)
        keys = self._position(keys, attention.key_norm, attention, batch)
        if attention.value_norm:
            values = [self.norm(values[0], attention.value_norm)]
        new = torch.stack([keys, *values])
        self.write_slots(cache, batch.slots, to_bytes(new) if self.int8_kv else new)
        return queries

    def _position(
        self, heads: Tensor, norm: Norm | None, attention: Attention, batch: Batch
    ) -> Tensor:
        """Norms queries or keys, and rotates them to their positions."""
        if norm and (latent := attention.latent):
            heads = torch.cat([self.norm(heads[..., :latent], norm), heads[..., latent:]], -1)
        elif norm:
            heads = self.norm(heads, norm)
        if attention.rotary is None:
            return heads
        cos_sin = attention.rotary.index_select(0, batch.positions)[:, None]
        return rotate(heads, cos_sin, attention.latent or 0)

    def mix(
        self, queries: Tensor, keys: Tensor, values: Tensor, distances: Tensor, attention: Attention
    ) -> Tensor:
        """Attention over [sequences, heads, tokens, head_dim]. `scores` explains `distances`."""
        # Fused kernels would copy a latent for each head, if they took it at all.
        has_terms = attention.slopes is not None or attention.sinks is not None
        if attention.softcap or has_terms or attention.latent:
            weights = softmax(scores(queries, keys, distances, attention), attention.sinks)
            return weighted(weights, values)
        return self.fused_attention(
            queries, keys, values, visible(distances, attention)[:, None], attention.scale
        )

    def fused_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, is_seen: Tensor, scale: float
    ) -> Tensor:
        return F.scaled_dot_product_attention(
            queries, keys, values, attn_mask=is_seen, scale=scale, enable_gqa=True
        )
