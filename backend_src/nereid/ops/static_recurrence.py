"""Recurrent layers in plain torch for a grid of fixed shape, with no value read on the host.

A sequence's rows are taken a chunk at a time, as matrix products. A tree lies within the first
chunk, where a row sees its ancestors in place of all the rows before it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nereid.ops.attention import is_ancestor
from nereid.ops.interface import Batch, Convolution, Recurrence
from nereid.ops.recurrence import RecurrenceTerms, convolved, recur_once, terms_of, with_skip
from nereid.ops.state_slots import MAX_STATE_WRITES

CHUNK = 64


class GridStates:
    """One layer's states, as the sequences of a grid read and write them."""

    def __init__(self, states: Tensor, batch: Batch) -> None:
        assert batch.state_slots is not None
        self._states, self._batch = states, batch
        self.count, self.length = len(batch.spans), batch.longest
        reads, writes = batch.state_slots.view(self.count, -1, 2).unbind(-1)
        self._first_reads = reads[:, 0]
        # A fixed number of rows write. Those that were not asked to write go to the spare slot.
        targets, self.written_rows = writes.topk(min(self.length, MAX_STATE_WRITES))
        self._targets = torch.where(targets < 0, len(states) - 1, targets).flatten().long()
        self.sequences = self.range(self.count)[:, None]

    def range(self, count: int) -> Tensor:
        return torch.arange(count, device=self._states.device)

    def read(self) -> Tensor:
        """The state from which each sequence starts."""
        found = self._states.index_select(0, self._first_reads.clamp(min=0))
        return found.masked_fill((self._first_reads < 0).view(-1, *[1] * (found.dim() - 1)), 0)

    def write(self, after_rows: Tensor) -> None:
        """Stores the states that follow each of `written_rows` in their slots."""
        self._states.index_copy_(0, self._targets, after_rows.flatten(0, 1))

    def first_chunk_mask(self) -> Tensor:
        """[sequences, rows, rows]: whether the second row leads to the first, or is the first."""
        rows = self.range(min(self.length, CHUNK))
        _, _, cached, _, trunk, _ = self._batch.spans[:, None, None].unbind(-1)
        nodes = rows - (trunk - cached)
        ancestors = self._batch.ancestors.view(self.count, -1, 1, 2)[:, : len(rows)]
        is_on_path = (nodes < 0) | is_ancestor(ancestors, nodes) | (rows == rows[:, None])
        return (rows <= rows[:, None]) & is_on_path

    def in_chunks(self, x: Tensor) -> Tensor:
        """Reshapes [rows, heads, width] to [sequences, chunks, heads, rows, width].

        Padding becomes zeros: it may be NaN, which a weight of 0 would not hide.
        """
        is_padding = self.range(self.length) >= self._batch.spans[:, 1:2]
        x = torch.unflatten(x, 0, (self.count, -1)).masked_fill(is_padding[..., None, None], 0)
        size = min(self.length, CHUNK)
        x = F.pad(x, (0, 0, 0, 0, 0, -self.length % size))
        return torch.unflatten(x, 1, (-1, size)).transpose(2, 3)


def convolve(x: Tensor, convolution: Convolution, grid: GridStates) -> Tensor:
    kept = len(convolution.weight) - 1
    inputs = torch.cat([grid.read(), torch.unflatten(x.float(), 0, (grid.count, -1))], 1)
    mask = grid.first_chunk_mask()
    size = mask.shape[-1]
    # For each of the inputs, the place of the one before it on its path.
    previous = (grid.range(kept + grid.length) - 1).repeat(grid.count, 1)
    previous[:, kept : kept + size] = kept - 1 + (mask.tril(-1) * (grid.range(size) + 1)).amax(-1)
    places = [(kept + grid.range(grid.length)).expand(grid.count, -1)]
    for _ in range(kept):
        places.insert(0, previous.gather(1, places[0]))
    windows = inputs[grid.sequences[..., None], torch.stack(places, -1)]
    grid.write(windows[grid.sequences, grid.written_rows][:, :, 1:])
    return convolved(windows, convolution).flatten(0, 1)


def recur(qkv: Tensor, steps: Tensor, recurrence: Recurrence, grid: GridStates) -> Tensor:
    terms, state = terms_of(qkv, steps, recurrence), grid.read()
    if grid.length == 1:
        state, outputs = recur_once(state, terms, recurrence)
        grid.write(state[:, None])
        return outputs.flatten(1)

    queries, keys, values, log_decays, strengths = RecurrenceTerms(*map(grid.in_chunks, terms))
    first = grid.first_chunk_mask()[:, None, None]
    later = torch.ones_like(first).tril().expand(-1, keys.shape[1] - 1, -1, -1, -1)
    mask = torch.cat([first, later], 1)
    totals = mask.float() @ log_decays
    from_start = totals.exp()  # the decay from its chunk's start to each row
    between = (totals - totals.mT).masked_fill(~mask, -torch.inf).exp()  # and between two rows

    # A row adds outer(key, news) to the state. Under the delta rule, its news leave out what the
    # state would answer to its key, which depends on earlier news: a triangular system.
    news, erased = strengths * values, None
    if recurrence.skip is None:
        overlaps = strengths * between * (keys @ keys.mT)
        known = torch.cat([news, strengths * from_start * keys], -1)
        solved = torch.linalg.solve_triangular(overlaps, known, upper=False, unitriangular=True)
        news, erased = solved.split([recurrence.value_dim, recurrence.key_dim], -1)
    carried = (between[..., -1, :, None] * keys).mT
    chunk_states, chunk_news = [], []
    for chunk in range(keys.shape[1]):
        own = news[:, chunk] if erased is None else news[:, chunk] - erased[:, chunk] @ state
        chunk_states.append(state)
        chunk_news.append(own)
        state = from_start[:, chunk, :, -1:] * state + carried[:, chunk] @ own
    starts, news = torch.stack(chunk_states, 1), torch.stack(chunk_news, 1)

    chunks = grid.sequences, grid.written_rows // CHUNK
    rows = *chunks, slice(None), grid.written_rows % CHUNK
    added = (between[rows][..., None] * keys[chunks]).mT @ news[chunks]
    grid.write(from_start[rows][..., None] * starts[chunks] + added)

    outputs = from_start * (queries @ starts) + (between * (queries @ keys.mT)) @ news
    outputs = outputs.transpose(2, 3).flatten(1, 2)[:, : grid.length].flatten(0, 1)
    return with_skip(outputs, terms.values, recurrence).flatten(1)
