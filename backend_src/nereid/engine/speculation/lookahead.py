"""Jacobi iteration that keeps the n-grams of its trajectory, and verifies them as branches.

The window has a row for each of the last two iterations. The older row is a chain, and each token
of the newer hangs from the one that predicted it. With the next prediction, a column is a trigram.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from nereid.engine.search.branch import Branch
from nereid.engine.speculation.drafter import Drafter, DraftRequest, StepOutcome
from nereid.engine.speculation.jacobi import filler
from nereid.engine.tree import ROOT, DraftTree

POOLED_PROMPT_TOKENS = 2048
POOLED_FOR_EACH_TOKEN = 16


@dataclass
class JacobiWindow:
    columns: list[tuple[int, int]] = field(default_factory=list)  # (older, newer)
    draft: DraftTree | None = None
    tips: list[int] = field(default_factory=list)  # the newer row's nodes in the draft
    # What has followed each token, the latest last.
    pool: dict[int, list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))

    def remember(self, first: int, second: int, third: int) -> None:
        others = [rest for rest in self.pool[first] if rest != (second, third)]
        self.pool[first] = [*others, (second, third)][-POOLED_FOR_EACH_TOKEN:]


class Lookahead(Drafter):
    name = "lookahead"
    reads_logits = True
    default_nodes = 12

    def __init__(self) -> None:
        self._windows: dict[Branch, JacobiWindow] = {}

    def propose(self, asks: list[DraftRequest]) -> None:
        for ask in asks:
            window, tree = self._window(ask.branch), ask.tree
            # Half of the nodes look ahead, and the rest verify.
            size = min(ask.nodes // 4, ask.depth - 1)
            fresh = filler(ask.branch, size + 1)
            window.columns = [*window.columns, *itertools.pairwise(fresh)][:size]
            node, window.tips, window.draft = ROOT, [], tree
            for older, newer in window.columns:
                node = tree.add(node, older)
                window.tips.append(tree.add(node, newer))
            for rest in reversed(window.pool.get(ask.branch.tokens[-1], [])):
                tree.add_chain(rest[: min(ask.depth, ask.nodes - len(tree))])

    def observe(self, branch: Branch, outcome: StepOutcome) -> None:
        window = self._windows.get(branch)
        if window and outcome.draft is window.draft:
            for column, tip in enumerate(window.tips):
                older, newer = window.columns[column]
                predicted = int(outcome.logits[tip + 1].argmax())
                window.remember(older, newer, predicted)
                window.columns[column] = newer, predicted

    def forget(self, branch: Branch) -> None:
        self._windows.pop(branch, None)

    def _window(self, branch: Branch) -> JacobiWindow:
        if branch not in self._windows:
            window, tokens = JacobiWindow(), branch.tokens[-POOLED_PROMPT_TOKENS:]
            for trigram in zip(tokens, tokens[1:], tokens[2:], strict=False):
                window.remember(*trigram)
            self._windows[branch] = window
        return self._windows[branch]
