"""How much of the waiting prompts a step may take.

Nothing is cancelled, admitted or streamed during a step, so steps are sized by predicted time.
Work is counted in tokens at a prompt's start. Later ones cost more, as they attend to more.
"""

from collections.abc import Callable

ALONE_SECONDS = 0.25  # the length of a step that has only prompts
# Beside running streams a step may be this many times as long as it is without prompts. Then the
# streams go at half their pace, and so does the prompt.
STRETCH = 2
UNNOTICED_SECONDS = 0.05  # about as long as tokens wait to share a response
LEAST_ALONE = 64  # smaller chunks would spend their time reading weights, not multiplying
LEAST_WORK = 8  # what prompts get beside running streams, however slow the machine is
LEARNING_RATE = 0.25


class PrefillBudget:
    def __init__(self, tokens: int, decoding_seconds: Callable[[int], float], least: int) -> None:
        """`tokens` is the fixed limit, and `least` the work that prompts get even beside streams.

        `decoding_seconds` gives a step's time from its number of rows, as measured at start-up.
        """
        self.tokens = tokens
        self._decoding_seconds, self._least = decoding_seconds, least
        self._slowdown = 1.0  # against start-up, from longer contexts or a busier machine
        self._work_seconds = decoding_seconds(LEAST_ALONE) / LEAST_ALONE

    def work(self, streams: int) -> float:
        """The work that prompts may add to a step in which that many sequences are decoding."""
        if not streams:
            return max(LEAST_ALONE, ALONE_SECONDS / self._work_seconds)
        usual = self._usual_seconds(streams)
        spare = max(STRETCH * usual, UNNOTICED_SECONDS) - usual
        return max(self._least, spare / self._work_seconds)

    def record(self, rows: int, work: float, seconds: float) -> None:
        """Learns from a finished step. `rows` counts its decoding and draft tokens."""
        if not work:
            slowdown = seconds / self._decoding_seconds(rows)
            self._slowdown = _nudged(self._slowdown, slowdown)
        elif 2 * work >= min(self.work(rows), LEAST_ALONE):  # less would drown in the step's noise
            spent = seconds - self._usual_seconds(max(1, rows))
            self._work_seconds = _nudged(self._work_seconds, spent / work)

    def _usual_seconds(self, rows: int) -> float:
        return self._slowdown * self._decoding_seconds(rows)


def _nudged(estimate: float, seen: float) -> float:
    """A moving average, clamped so that one unusually slow or quick step changes it little."""
    return estimate + LEARNING_RATE * (min(max(seen, estimate / 2), estimate * 4) - estimate)
