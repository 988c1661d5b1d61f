"""When streams send their waiting tokens. A response costs a good part of a token's CPU time."""

import math

RESPONSES_PER_CORE = 125  # each second, which take about a tenth of the core's time
LONGEST_INTERVAL_SECONDS = 0.25


class StreamPacer:
    """Tokens wait for as many further steps as should come within the interval, and no longer.

    The interval grows while the streams together would send over `max_rate` responses a second.
    """

    def __init__(self, interval_seconds: float, max_rate: float = math.inf) -> None:
        self.held_until = 0.0  # backpressure from postprocessing, which overrides the interval
        self._interval = self._least_interval = interval_seconds
        self._max_rate = max_rate if interval_seconds else math.inf
        self._deadline, self._last_step = math.inf, -math.inf

    @property
    def due(self) -> float:
        return max(self._deadline, self.held_until)

    def note_waiting(self, since: float) -> None:
        self._deadline = min(self._deadline, since + self._interval)

    def note_step(self, now: float) -> None:
        """Call after `note_waiting`. Tokens are due now if the next step would come too late."""
        next_step, self._last_step = 2 * now - self._last_step, now
        if next_step > self._deadline:
            self._deadline = now

    def note_sent(self, responses: float = 1) -> None:
        self._deadline = math.inf
        affordable = min(responses / self._max_rate, LONGEST_INTERVAL_SECONDS)
        self._interval = max(self._least_interval, affordable)
