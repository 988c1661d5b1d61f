"""What may stand in place of a recurrent state's slot in a batch. The scheduler has no torch."""

NO_SLOT = -1  # read: go on from the row before; write: keep no state
ZERO_STATE = -2  # read: a sequence's start
MAX_STATE_WRITES = 16  # by one sequence in one step
