from concurrent.futures import ThreadPoolExecutor

import pytest

from nereid.serving.watchdog import Backoff, Heartbeat, Watchdog
from nereid.settings import Settings


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("nereid.serving.watchdog.time", type("", (), {"monotonic": lambda: now[0]}))
    return now


def test_pauses_double_to_a_limit_and_end_after_a_stable_run(clock):
    backoff, pauses = Backoff(), []
    for uptime in [1, 1, 0, 1, 0, 0, 0, 0, 31, 1]:
        if uptime:
            backoff.note_up()
        clock[0] += uptime
        pauses.append(backoff.note_down())
        assert backoff.is_due == (not pauses[-1])
        clock[0] += pauses[-1]
        assert backoff.is_due
    assert pauses == [0, 0.5, 1, 2, 4, 8, 15, 15, 0, 0.5]


def test_a_watcher_that_was_itself_suspended_blames_nobody(clock):
    watchdog, states = Watchdog(Settings(stall_seconds=6)), []
    for seconds in [3600, 1, 1, 1, 1, 1]:
        clock[0] += seconds
        watchdog.tick()
        states.append(watchdog.is_late + watchdog.has_stalled)
    assert states == [0, 0, 1, 1, 1, 2]
    watchdog.feed()
    assert not watchdog.is_late


def test_a_heart_beats_through_short_work_and_stops_in_long_work(tmp_path):
    file = tmp_path / "heartbeat"
    heartbeat = Heartbeat(file)

    def beats():
        file.unlink(missing_ok=True)
        heartbeat.beat()
        return file.exists()

    assert [beats(), beats()] == [True, True]
    with heartbeat:
        assert beats()
    with heartbeat:
        assert [beats(), beats(), beats()] == [True, False, False]
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(heartbeat.__enter__)
            other_thread.submit(heartbeat.__exit__)
        assert not beats()
    assert beats()
