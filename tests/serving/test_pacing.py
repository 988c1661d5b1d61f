import math

import pytest

from nereid.backend.pacing import StreamPacer


def responses(step_times, pacing):
    """When each is sent, and how many steps' tokens it has."""
    sent, waiting = [], 0
    for now, later in zip(step_times, [*step_times[1:], math.inf], strict=True):
        waiting += 1
        pacing.note_waiting(now)
        pacing.note_step(now)
        if pacing.due < later:
            sent.append((pacing.due, waiting))
            waiting = 0
            pacing.note_sent()
    return sent


@pytest.mark.parametrize(("step", "shared"), [(12, 5), (20, 3), (30, 2), (49, 2), (51, 1)])
def test_all_the_steps_that_fit_share_a_response_which_leaves_with_the_last(step, shared):
    sent = responses(range(0, 31 * step, step), StreamPacer(50))
    assert sent[1:] == [(count * step, shared) for count in range(shared, 31, shared)]


def test_a_step_that_is_late_is_not_waited_for():
    assert responses([0, 10, 20, 500], StreamPacer(50)) == [(0, 1), (60, 2), (500, 1)]


def test_nothing_is_sent_while_postprocessing_is_behind():
    pacing = StreamPacer(0)
    pacing.held_until = 25
    assert responses([0, 10, 20, 30], pacing) == [(25, 3), (30, 1)]


@pytest.mark.parametrize(
    ("interval", "streams", "seconds"),
    [(0.04, 1, 0.04), (0.04, 40, 0.04), (0.04, 100, 0.1), (0.04, 9000, 0.25), (0, 9000, 0)],
)
def test_the_interval_grows_with_the_streams_up_to_a_bound(interval, streams, seconds):
    pacing = StreamPacer(interval, max_rate=1000)
    pacing.note_sent(9000)
    pacing.note_sent(streams)
    pacing.note_waiting(0)
    assert pacing.due == seconds
