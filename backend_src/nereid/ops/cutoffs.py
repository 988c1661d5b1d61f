"""What sampling takes and gives, on the host and on a device alike."""

from typing import NamedTuple

NOT_FINITE, NONE_LEFT = -1, -2  # in place of a token


class Cutoffs(NamedTuple):
    """In the order in which they apply. The defaults cut nothing."""

    temperature: float = 0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    typical_p: float = 1
    epsilon_cutoff: float = 0
    eta_cutoff: float = 0


GREEDY = Cutoffs()
