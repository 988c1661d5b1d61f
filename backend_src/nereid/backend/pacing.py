"""When streams send their waiting tokens. A response costs a good part of a token's CPU time."""

import math


class StreamPacer:
    """Tokens wait for as many further steps as should come within the interval, and no longer."""

    def __init__(self, interval_seconds: float) -> None:
        self.held_until = 0.0  # backpressure from postprocessing, which overrides the interval
        self._interval = interval_seconds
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

    def note_sent(self) -> None:
        self._deadline = math.inf
