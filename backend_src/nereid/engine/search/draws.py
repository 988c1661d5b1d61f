"""What a device needs in order to choose a token itself, and what it sends back."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nereid.engine.outputs import Alternatives

NOT_FINITE, NONE_LEFT = -1, -2  # in place of a token


class Cutoffs(NamedTuple):
    """The defaults cut nothing."""

    temperature: float = 0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    typical_p: float = 1
    epsilon_cutoff: float = 0
    eta_cutoff: float = 0


class Edit(NamedTuple):
    """A change to some scores: an addition, or else a repetition penalty."""

    ids: NDArray[np.intp]
    amounts: NDArray[np.float32] | float


class Edits(NamedTuple):
    """In the order in which they apply."""

    biases: list[Edit]
    repetitions: list[Edit]
    shifts: list[Edit]


class Draw(NamedTuple):
    row: int  # of the step's states
    cutoffs: Cutoffs = Cutoffs()
    chance: float = 0  # from [0, 1)
    edits: Edits | None = None
    describes: bool = False  # log probabilities are wanted


class Drawn(NamedTuple):
    token: int
    log_prob: float = 0
    alternatives: Alternatives | None = None
