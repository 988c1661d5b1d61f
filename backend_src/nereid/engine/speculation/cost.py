"""What a step costs on this machine, by its number of rows."""

import time
from collections.abc import Callable
from functools import cache

import numpy as np

from nereid.engine.runners.base import Runner

ROWS = (1, 2, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512)
ROUNDS = 3
PATIENCE_SECONDS = 3  # no further round of timing begins after this long
# A step this many times as slow as one of a single row is limited by arithmetic, as all larger are.
SATURATED = 3


class StepCost:
    def __init__(self, seconds_by_rows: dict[int, float]) -> None:
        self._rows = np.array(list(seconds_by_rows))
        # Noise only adds time, so no step counts as slower than a larger one.
        self._seconds = np.minimum.accumulate(list(seconds_by_rows.values())[::-1])[::-1]
        self.of: Callable[[int], float] = cache(self._interpolated)  # in seconds

    @classmethod
    def assumed(cls) -> "StepCost":
        """A typical accelerator's costs, for when steps cannot be timed."""
        return cls({1: 0.01, 128: 0.015, 512: 0.04})

    @classmethod
    def measure(cls, runner: Runner) -> "StepCost":
        def timed(rows: int) -> float:
            started = time.perf_counter()
            runner.dummy_step(rows)
            return time.perf_counter() - started

        runner.dummy_step(1)
        best: dict[int, float] = {}
        deadline = time.monotonic() + PATIENCE_SECONDS
        for _ in range(ROUNDS):
            for rows in ROWS:
                best[rows] = min(best.get(rows, np.inf), timed(rows))
                if rows >= 8 and best[rows] > SATURATED * best[1]:
                    break
            if time.monotonic() > deadline:
                break
        return cls(best)

    def _interpolated(self, rows: int) -> float:
        return float(np.interp(rows, self._rows, self._seconds) * max(1, rows / self._rows[-1]))
