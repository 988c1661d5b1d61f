"""Tells `generator` how long a request with a deadline spent in `preprocessing`.

Only the token ids pass between the two, and users keep copies of the ensemble's config. So the
time follows the ids, as one negative number.
"""

LEAST_WAIT_SECONDS = 0.05


def with_wait(ids: list[int], seconds: float) -> list[int]:
    """A caller's own negative id is followed by a time too, so that it is not taken for one."""
    if seconds < LEAST_WAIT_SECONDS and ids[-1] >= 0:
        return ids
    return [*ids, ~round(1000 * seconds)]


def take_wait(ids: list[int]) -> float:
    """Removes the time from the ids, and gives it in seconds."""
    return ~ids.pop() / 1000 if ids[-1] < 0 else 0
