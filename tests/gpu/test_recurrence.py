"""Convolutions and recurrences against the reference, with states in slots that are set by hand."""

import pytest
import torch
from torch.testing import assert_close

from nereid.engine.runners.batches import make_batch
from nereid.engine.sequence import Segment
from nereid.ops.interface import Convolution, Recurrence
from nereid.ops.state_slots import NO_SLOT, ZERO_STATE
from support.tolerances import REFERENCE, check, exact, placed, values

SLOTS, PADDING = 10, 2


def chain(rows, read, write):
    """The slots that each row of a sequence reads and writes."""
    return list(zip([read, *[NO_SLOT] * (rows - 1)], [*[NO_SLOT] * (rows - 1), write], strict=True))


# Each step is a list of sequences. Slots begin as NaN, and slot 9 is never written.
STEPS = [
    # A prompt's first chunk leaves a snapshot in 1. The other prompt is shorter than the taps.
    [chain(2, ZERO_STATE, 1) + chain(2, NO_SLOT, 0), chain(1, ZERO_STATE, 2)],
    # The next chunk works in place, and two sequences fork from the snapshot.
    [chain(2, 0, 0), chain(1, 1, 3), chain(2, 1, 4)],
    # A tree's nodes read what their parents wrote in this launch. The other sequence keeps nothing.
    [[(0, 0), (NO_SLOT, 5), (0, 6), (5, 7), (6, 8)], chain(1, 2, NO_SLOT)],
]


def batch_of(sequences, device, padding=0):
    batch = make_batch([Segment([0] * 64, 0, [0] * len(rows), 0) for rows in sequences], "cpu")
    slots = [pair for rows in sequences for pair in rows]
    spans = batch.spans.tolist() + [[len(slots), 0, 0, len(batch.pages), 0, 0]] * padding
    slots += [(NO_SLOT, NO_SLOT)] * padding
    return batch._replace(
        spans=batch.spans.new_tensor(spans, device=device),
        state_slots=batch.spans.new_tensor(slots, device=device),
    )


def check_steps(ops, layer, steps=STEPS, first_slot=0):
    if isinstance(layer, Convolution):
        name, widths = "convolve", [layer.weight.shape[1]]
    else:
        qkv = 2 * layer.key_heads * layer.key_dim + layer.heads * layer.value_dim
        name, widths = "recur", [qkv, layer.heads * (2 if layer.skip is None else 1)]
    states = ops.state_cache(first_slot + SLOTS, layer)
    states[first_slot:] = torch.nan
    expected_states = REFERENCE.state_cache(SLOTS, layer).fill_(torch.nan)
    for sequences in steps:
        rows, batch = sum(map(len, sequences)), batch_of(sequences, ops.device, PADDING)
        batch.state_slots[batch.state_slots >= 0] += first_slot
        x = values(rows + PADDING, sum(widths))
        x[rows:] = torch.nan
        inputs = ops.constant(x).split(widths, 1)
        actual = getattr(ops, name)(*inputs, placed(ops, layer), states, batch)
        expected = getattr(REFERENCE, name)(
            *x[:rows].split(widths, 1), layer, expected_states, batch_of(sequences, "cpu")
        )
        assert expected.isfinite().all()
        check(ops, actual[:rows], expected, least=1e-4)
        actual_states = states[first_slot:].cpu()
        assert_close(actual_states, expected_states, atol=1e-5, rtol=1e-5, equal_nan=True)


def make_recurrence(kind, heads, key_heads, key_dim, value_dim):
    skip = values(heads) if kind == "mamba2" else None
    rates = -torch.rand(heads) - 0.1
    return Recurrence(heads, key_heads, key_dim, value_dim, rates, values(heads), skip)


@pytest.mark.parametrize(
    ("taps", "channels", "is_plain"), [(4, 131, False), (3, 20, True), (5, 3, False)]
)
def test_convolution(ops, taps, channels, is_plain):
    bias = None if is_plain else values(channels)
    check_steps(ops, Convolution(values(taps, channels), bias, silu=not is_plain))


@pytest.mark.parametrize("kind", ["delta", "mamba2"])
def test_recurrence(ops, kind):
    """The keys are so wide that a value takes two programs."""
    check_steps(ops, make_recurrence(kind, 2, 1, 130, 11))


def test_neighbouring_heads_share_their_keys(ops):
    check_steps(ops, make_recurrence("delta", 6, 2, 5, 3), [[chain(2, ZERO_STATE, 0)]])


def test_tiny_and_huge_steps_keep_their_precision(ops):
    """A norm follows the recurrence, so a small output's relative error matters."""
    ones, steps = torch.ones(4), exact(torch.tensor([[-30, -12, 0.5, 100]]))
    layer = placed(ops, Recurrence(4, 1, 1, 1, -ones, 0 * ones, 0 * ones))
    states, batch = ops.state_cache(1, layer), batch_of([chain(1, ZERO_STATE, 0)], ops.device)
    ops.recur(ops.constant(torch.ones(1, 6)), ops.constant(steps), layer, states, batch)
    assert_close(states.view(1, 4).cpu(), torch.nn.functional.softplus(steps), atol=0, rtol=1e-5)


def test_slots_beyond_32_bit_offsets(ops):
    if ops.dtype != torch.float16:
        pytest.skip("one dtype will do, as the states take 8 GiB")
    layer = make_recurrence("mamba2", 1, 1, 4, 4)
    check_steps(ops, layer, STEPS[:2], first_slot=2**31 // 16)


@pytest.mark.parametrize(
    "sizes",
    [("delta", 32, 16, 128, 128), ("mamba2", 128, 8, 128, 80), ("mamba2", 48, 1, 256, 64)],
    ids=str,
)
def test_recurrent_layers_of_real_sizes(ops, sizes):
    if ops.device.type == "cpu":
        pytest.skip("too slow to interpret")
    steps = [*STEPS, [chain(300, 0, 0), chain(1, 3, 3)]]
    check_steps(ops, make_recurrence(*sizes), steps)
    check_steps(ops, Convolution(values(4, 8192), values(8192), silu=True), steps)
