"""Fixed-point iteration: what the model made of the last window is the guess for the next."""

from nereid.engine.search.branch import Branch
from nereid.engine.speculation.drafter import Drafter, DraftRequest, StepOutcome


class Jacobi(Drafter):
    name = "jacobi"
    reads_logits = True

    def __init__(self) -> None:
        self._guesses: dict[Branch, list[int]] = {}

    def propose(self, asks: list[DraftRequest]) -> None:
        for ask in asks:
            size = min(ask.nodes, ask.depth)
            window = self._guesses.get(ask.branch, []) + filler(ask.branch, size)
            ask.tree.add_chain(window[:size])

    def observe(self, branch: Branch, outcome: StepOutcome) -> None:
        unsettled = outcome.logits[len(outcome.path) + 1 :]
        self._guesses[branch] = [int(row.argmax()) for row in unsettled]

    def forget(self, branch: Branch) -> None:
        self._guesses.pop(branch, None)


def filler(branch: Branch, count: int) -> list[int]:
    """Tokens for the places of a window that have no guess yet. Any would do."""
    return (branch.tokens[-count:] * count)[:count]
