"""What a drafter is. Nothing that it proposes can change a reply."""

import heapq
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nereid.engine.runners.base import Runner
from nereid.engine.search.branch import Branch
from nereid.engine.search.rows import Row, ranked
from nereid.engine.sequence import Segment
from nereid.engine.tree import ROOT, DraftTree

GUESSES = 10  # children that a network offers for a node


@dataclass(eq=False)
class DraftRequest:
    """A branch's draft, for a drafter to fill in. Only the likeliest `nodes` are kept."""

    branch: Branch
    nodes: int
    depth: int  # no path may be longer
    floor: float = 0  # a node less likely than this is not worth a further level
    tree: DraftTree = field(default_factory=DraftTree)

    def token_at(self, node: int) -> int:
        return self.branch.tokens[-1] if node == ROOT else self.tree.tokens[node]


@dataclass(slots=True)
class StepOutcome:
    """What a step computed for one branch. The tensors last only until the next step."""

    first_position: int
    rows: list[int]  # in `states`, for the kept tokens from `first_position` on
    states: list[Tensor]  # the final state, then those of the drafter's taps
    draft: DraftTree
    path: list[int]  # the draft's nodes that were kept
    logits: list[Row]  # the last known token's, then each node's


class Drafter(ABC):
    name: str
    default_nodes = 5
    taps: tuple[int, ...] = ()  # the model's layers whose inputs it reads
    context = 0  # how many of a prompt's last tokens it needs states for
    reads_every_row = False  # it needs the state of each token that is computed
    reads_logits = False  # it needs logits, which must then come to the host

    @abstractmethod
    def propose(self, asks: list[DraftRequest]) -> None:
        """Adds guesses to each request's tree."""

    def before_step(self, segments: list[Segment]) -> None:  # noqa: B027
        """Called with every step's segments, before any draft is asked for."""

    def observe(self, branch: Branch, outcome: StepOutcome) -> None:  # noqa: B027
        """Called after each step, for every branch in it that this drafter serves."""

    def after_step(self) -> None:  # noqa: B027
        """Called once a step's branches have all been observed, before any page is reused."""

    def forget(self, branch: Branch) -> None:  # noqa: B027
        """Called when a branch has ended, or its tokens are about to be rewritten."""

    def start_over(self) -> None:  # noqa: B027
        """Called when a step was interrupted, after which no cache can be trusted."""


Pick = tuple[DraftRequest, int]  # a node whose children are wanted
Guesses = tuple[list[int], list[float]]  # tokens and their probabilities, likeliest first


class LevelDrafter(Drafter):
    """A network that grows all its trees together, one level for each pass."""

    width = 4  # nodes of a tree that one pass expands
    levels = 6  # the most passes for one draft
    level_seconds = 0.0  # what a pass takes, as `grow` has measured it
    runner: Runner | None = None  # set if its network runs through a runner of its own

    def grow(
        self, asks: list[DraftRequest], expand: Callable[[int, list[Pick]], list[Guesses]]
    ) -> None:
        """Grows the trees. `expand` takes a level and its picks, and guesses their children."""
        picks = [(ask, ROOT) for ask in asks]
        for level in range(self.levels):
            if not picks:
                break
            started = time.perf_counter()
            fresh: dict[DraftRequest, list[int]] = defaultdict(list)
            for (ask, parent), guesses in zip(picks, expand(level, picks), strict=True):
                fresh[ask] += [ask.tree.add(parent, *guess) for guess in zip(*guesses, strict=True)]
            if level or not self.level_seconds:  # the first may also catch up with a prompt
                seconds = time.perf_counter() - started
                self.level_seconds = min(seconds, 1.1 * (self.level_seconds or seconds))
            picks = [
                (ask, node)
                for ask, nodes in fresh.items()
                if level + 1 < ask.depth
                for node in self._promising(ask, nodes)
            ]

    def _promising(self, ask: DraftRequest, nodes: list[int]) -> list[int]:
        chances, floor = ask.tree.chances, ask.floor
        if len(chances) >= ask.nodes:  # a child must beat one of the nodes that would be kept
            floor = max(floor, heapq.nlargest(ask.nodes, chances)[-1])
        best = heapq.nlargest(self.width, nodes, key=chances.__getitem__)
        return [node for node in best if chances[node] > floor]


def likeliest(
    logits: Row, token_map: NDArray[np.int64] | None = None, count: int = GUESSES
) -> Guesses:
    # The 50 best stand in for the vocabulary, which saves a softmax over all of it.
    ids = ranked(logits, 50)
    if not len(ids) or not np.isfinite(logits[ids[0]]):
        return [], []
    weights = np.exp(logits[ids] - logits[ids[0]])
    tokens = ids if token_map is None else token_map[ids]
    return tokens[:count].tolist(), (weights[:count] / weights.sum()).tolist()
