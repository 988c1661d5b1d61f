"""What a device needs in order to choose a token itself, and what it sends back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from nereid.engine.outputs import Alternatives
from nereid.engine.search.token_masks import TokenMask
from nereid.ops.cutoffs import Cutoffs

# Each row is a token and an amount. A float32 holds any token's id exactly.
Entries = NDArray[np.float32]

NO_ENTRIES: Entries = np.empty((0, 2), np.float32)


class Edits(NamedTuple):
    """Changes to a row of scores, in the order in which they apply."""

    biases: Sequence[Entries] = ()
    seen: Entries = NO_ENTRIES  # each token to be penalized, and how often the reply has it
    penalties: tuple[float, float, float] = (1, 0, 0)  # repetition, presence, frequency
    allowed: TokenMask | None = None


# Every token needs a Draw and a Drawn, and a Struct is made several times as fast as a NamedTuple.
class Draw(Struct, gc=False):
    row: int  # of the step's states
    cutoffs: Cutoffs = Cutoffs()
    chance: float = 0  # the uniform random number, from [0, 1), that picks the token
    edits: Edits | None = None
    wants_log_probs: bool = False


class Drawn(Struct, gc=False):
    token: int
    log_prob: float = 0
    alternatives: Alternatives | None = None
