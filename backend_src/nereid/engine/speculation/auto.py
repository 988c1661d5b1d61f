"""`auto`: verifies the draft tokens that are likely enough to pay for their rows, and no others."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import accumulate

from nereid.engine.search.branch import Branch
from nereid.engine.speculation.cost import StepCost
from nereid.engine.speculation.drafter import Drafter, DraftRequest, LevelDrafter
from nereid.engine.tree import ROOT, DraftTree

NODES = 23  # the default limit on a draft's size
# If one more row costs this share of a whole token, the machine is busy and nothing is drafted.
BUSY = 0.8
# A look-up that is this likely to be right saves asking the network.
GOOD_LOOK_UP = 0.6
# A network that is not paying for itself may still use this share of the time, to try again.
TRIAL_SHARE = 0.02
# The time, in steps, that a network may lose for a request before it rests: at first, and at most.
FIRST_CREDIT, MOST_CREDIT = 2, 8
# Drafting stops a device from running ahead, so it must promise this many tokens a sequence.
LEAST_GAIN = 0.5
SAMPLED = 8  # branches whose look-ups stand for a whole batch's


class Acceptance:
    """How often a drafter has been right for one request, at each level of its confidence."""

    LEVELS = 10
    TRUST = 4  # the drafter's own confidence counts as this many trials

    def __init__(self) -> None:
        self._hits, self._trials = [0] * (self.LEVELS + 1), [0] * (self.LEVELS + 1)

    def calibrated(self, tree: DraftTree) -> DraftTree:
        result = DraftTree()
        for parent, token, claim in zip(tree.parents, tree.tokens, tree.confidences, strict=True):
            level = int(claim * self.LEVELS)
            rate = (self._hits[level] + self.TRUST * claim) / (self._trials[level] + self.TRUST)
            result.add(parent, token, rate)
        return result

    def record(self, tree: DraftTree, tokens: list[int]) -> None:
        """Scores a draft against the tokens that followed, its unverified nodes included."""
        truth = dict(zip([ROOT, *tree.follow(tokens)], tokens, strict=False))
        for parent, token, claim in zip(tree.parents, tree.tokens, tree.confidences, strict=True):
            if parent in truth:
                self._trials[int(claim * self.LEVELS)] += 1
                self._hits[int(claim * self.LEVELS)] += token == truth[parent]


@dataclass
class DraftRecord:
    """How the n-gram look-up and the network have done for one branch."""

    look_up: Acceptance = field(default_factory=Acceptance)
    network: Acceptance = field(default_factory=Acceptance)
    credit: float = FIRST_CREDIT  # steps that the network has saved, less what it has cost
    has_asked: bool = False
    known: int = 0
    proposals: list[tuple[Acceptance, DraftTree]] = field(default_factory=list)


class AutoSpeculation:
    def __init__(self, cost: StepCost, ngram: Drafter, network: LevelDrafter | None) -> None:
        self.cost, self._ngram, self._network = cost, ngram, network
        self._records: dict[Branch, DraftRecord] = defaultdict(DraftRecord)
        self.unscored: set[Branch] = set()  # branches whose last drafts are yet to be scored

    def propose(self, asks: list[DraftRequest], rows: int) -> dict[Branch, DraftTree]:
        """Gives each branch the draft that pays. The step has `rows` rows without them."""
        if self._is_busy(rows):
            return {}
        plain = self.cost.of(rows)
        self._ngram.propose(asks)
        self.unscored.update(ask.branch for ask in asks)
        trees, doubtful = {}, []
        for ask in asks:
            record = self._records[ask.branch]
            record.known, record.proposals = len(ask.branch.tokens), [(record.look_up, ask.tree)]
            record.credit = min(record.credit + TRIAL_SHARE, MOST_CREDIT)
            tree = trees[ask.branch] = record.look_up.calibrated(ask.tree)
            if record.credit > 0 and max(tree.chances, default=0) < GOOD_LOOK_UP:
                doubtful.append(ask)
        from_network = self._ask_network(doubtful, trees, plain)

        chances = sorted((c for tree in trees.values() for c in tree.chances), reverse=True)
        expected = accumulate(chances, initial=float(rows))
        rates = [tokens / self.cost.of(size) for size, tokens in enumerate(expected, rows)]
        count = rates.index(max(rates))
        least = chances[count - 1] if count else math.inf
        for ask in asks:
            tree = trees[ask.branch]
            trees[ask.branch] = tree.best(min(ask.nodes, sum(c >= least for c in tree.chances)))
        for branch in from_network:
            self._records[branch].credit -= self.cost.of(rows + count) / plain - 1
        return trees

    def should_draft(self, branches: list[Branch], rows: int) -> bool:
        """Whether look-ups promise more than running ahead does, going by the tokens known."""
        if not branches or self._is_busy(rows):
            return False
        # In a large batch a few stand for all, since each look-up takes the host's time.
        asks = [DraftRequest(branch, 4, 4) for branch in branches[:: -(-len(branches) // SAMPLED)]]
        self._ngram.propose(asks)
        trees = [self._records[a.branch].look_up.calibrated(a.tree) for a in asks]
        gain = sum(sum(tree.chances) for tree in trees) / len(asks) * len(branches)
        return gain > LEAST_GAIN * rows

    def observe(self, branch: Branch) -> None:
        self.unscored.discard(branch)
        if record := self._records.get(branch):
            tokens = branch.tokens[record.known :]
            for acceptance, tree in record.proposals:
                acceptance.record(tree, tokens)
                if acceptance is record.network:
                    record.credit += len(tokens) - 1
            record.proposals = []

    def forget(self, branch: Branch) -> None:
        self._records.pop(branch, None)
        self.unscored.discard(branch)

    def _is_busy(self, rows: int) -> bool:
        plain, fuller = self.cost.of(rows), self.cost.of(rows + 4)
        return (fuller - plain) / 4 > BUSY * plain / rows

    def _ask_network(
        self, asks: list[DraftRequest], trees: dict[Branch, DraftTree], step_seconds: float
    ) -> list[Branch]:
        if not (self._network and asks):
            return []
        # A further level gains a token about half as often as its parent is right.
        floor = 2 * self._network.level_seconds / step_seconds
        asks = [replace(ask, floor=floor, tree=DraftTree()) for ask in asks]
        started = time.perf_counter()
        self._network.propose(asks)
        steps_spent = (time.perf_counter() - started) / step_seconds
        for ask in asks:
            record = self._records[ask.branch]
            # Reading the prompt is paid once, and says nothing of what later drafts will gain.
            record.credit -= steps_spent * record.has_asked
            if ask.tree:
                record.has_asked = True
                record.proposals.append((record.network, ask.tree))
                trees[ask.branch] = record.network.calibrated(ask.tree)
        return [ask.branch for ask in asks if ask.tree]
