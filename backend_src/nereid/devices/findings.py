"""The result of comparing a kernel or a graph with plain torch."""

from collections.abc import Callable
from typing import NamedTuple


class Finding(NamedTuple):
    op: str  # a method of `Ops`, or "graphs"
    sizes: str
    error: float | None  # relative; None if it did not run
    fault: str | None  # why it may not be used

    @classmethod
    def of(cls, op: str, sizes: str, compare: Callable[[], float], tolerance: float) -> "Finding":
        """Runs a comparison, and judges the error that it gives. An exception is a fault too."""
        try:
            error = compare()
        except Exception as cause:  # a compiler and a driver raise many types
            # A compiler quotes the source first, and gives its reason last.
            reason = str(cause).strip().rpartition("\n")[2]
            return cls(op, sizes, None, f"it failed with {type(cause).__name__}: {reason}")
        fault = f"it is wrong by {error:.2g}, where rounding explains {tolerance}"
        return cls(op, sizes, error, None if error <= tolerance else fault)
