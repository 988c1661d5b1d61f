"""The arithmetic of recurrent layers in plain torch, a row at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nereid.ops.interface import Convolution, Recurrence
from nereid.ops.state_slots import NO_SLOT, ZERO_STATE

UNIT_LENGTH_EPS = 1e-6


class RecurrenceTerms(NamedTuple):
    """What a recurrence takes from its rows, in float32, as [rows, heads, width or 1]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    log_decays: Tensor
    strengths: Tensor  # how much of a row's news enters the state


def terms_of(qkv: Tensor, steps: Tensor, recurrence: Recurrence) -> RecurrenceTerms:
    heads, key_heads, steps = recurrence.heads, recurrence.key_heads, steps.float()
    both = torch.unflatten(qkv[:, : 2 * key_heads * recurrence.key_dim], 1, (2 * key_heads, -1))
    both = both.float()
    values = torch.unflatten(qkv[:, -heads * recurrence.value_dim :], 1, (heads, -1)).float()
    strengths = dt = F.softplus(steps[:, :heads] + recurrence.step_bias)
    if recurrence.skip is None:
        both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS)
        strengths = steps[:, heads:].sigmoid()
    queries, keys = (
        both[:, :, None].expand(-1, -1, heads // key_heads, -1).flatten(1, 2).chunk(2, 1)
    )
    queries = queries * recurrence.key_dim**-0.5 if recurrence.skip is None else queries
    return RecurrenceTerms(
        queries, keys, values, (recurrence.rates * dt)[..., None], strengths[..., None]
    )


def recur_once(
    state: Tensor, terms: RecurrenceTerms, recurrence: Recurrence
) -> tuple[Tensor, Tensor]:
    """The next state and the output, for terms whose first axes are the state's."""
    state, news = state * terms.log_decays.exp()[..., None], terms.values
    if recurrence.skip is None:
        news = news - (terms.keys[..., None] * state).sum(-2)
    state = state + terms.keys[..., None] * (terms.strengths * news)[..., None, :]
    return state, with_skip((terms.queries[..., None] * state).sum(-2), terms.values, recurrence)


def with_skip(outputs: Tensor, values: Tensor, recurrence: Recurrence) -> Tensor:
    return outputs if recurrence.skip is None else outputs + recurrence.skip[:, None] * values


def convolved(windows: Tensor, convolution: Convolution) -> Tensor:
    """The convolution's output for each window of inputs, [..., taps, channels]."""
    sums = (windows * convolution.weight).sum(-2)
    sums = sums if convolution.bias is None else sums + convolution.bias
    return F.silu(sums) if convolution.silu else sums


def scan(
    states: Tensor, state_slots: Tensor, advance: Callable[[Tensor, int], tuple[Tensor, Tensor]]
) -> Tensor:
    """Stacks the outputs of `advance(state, row)`, which also gives the state after the row."""
    outputs = []
    state = zeros = torch.zeros_like(states[0])
    for row, (read, write) in enumerate(state_slots.tolist()):
        if read != NO_SLOT:
            state = zeros if read == ZERO_STATE else states[read]
        state, output = advance(state, row)
        if write != NO_SLOT:
            states[write] = state
        outputs.append(output)
    return torch.stack(outputs)
