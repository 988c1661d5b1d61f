"""Beam search, with the results of transformers'.

Beams need not share a step. One that has its logits keeps its best candidates, and waits.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nereid.engine.outputs import Output
from nereid.engine.scheduler import Scheduler
from nereid.engine.search.branch import Branch, TokenChoice
from nereid.engine.search.generation import Generation, dead_end
from nereid.engine.search.rows import Row, log_softmax, ranked
from nereid.engine.tree import DraftTree


@dataclass(frozen=True)
class Hypothesis:
    choices: list[TokenChoice]
    total: float
    score: float


@dataclass(frozen=True)
class Offer:
    """A beam's best next tokens, and the totals that they would give it."""

    tokens: list[int]
    totals: list[float]
    log_probs: Row


class Beams(Generation):
    def __init__(self, root: Branch, scheduler: Scheduler[Branch]) -> None:
        super().__init__(root, scheduler)
        request, penalty = self.request, self.request.options.length_penalty
        self._width, root.search = request.beam_width, self.request_id
        self._length_penalty = 1.0 if penalty is None else penalty
        # With this many candidates, `width` go on even if every beam offers every ending token.
        self._considered = self._width * max(2, 1 + len(request.eos_ids | request.stop_ids))
        self._live = {root: Hypothesis([], 0, 0)}  # best first
        self._finished: list[Hypothesis] = []  # best first
        self._offers: dict[Branch, Offer] = {}
        self._sent = 0

    def wake(self) -> None:
        for branch in self.branches:
            branch.paused = branch in self._offers or not branch.is_ready

    def advance(self, branch: Branch, logits: Sequence[Row], draft: DraftTree) -> list[Output]:
        if not np.isfinite(logits[0].max()):
            raise dead_end(logits[0])
        log_probs = log_softmax(logits[0])
        totals = branch.scores(log_probs) + np.float32(self._live[branch].total)
        tokens = ranked(totals, self._considered)
        self._offers[branch] = Offer(tokens.tolist(), totals[tokens].tolist(), log_probs)
        branch.paused = True
        if len(self._offers) < len(self._live):
            return []
        survivors = self._select()
        if survivors and not self._is_settled(survivors[0][1]):
            self._regroup(survivors)
            return self._agreed()
        if not self._finished:
            raise dead_end(logits[0])
        return self._results()

    def _select(self) -> list[tuple[Branch, Hypothesis]]:
        """Keeps the candidates that finish, and gives those that go on, with their parents."""
        candidates = [
            (total, token, parent)
            for parent in self._live
            for token, total in zip(
                self._offers[parent].tokens, self._offers[parent].totals, strict=True
            )
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        survivors: list[tuple[Branch, Hypothesis]] = []
        for rank, (total, token, parent) in enumerate(candidates[: self._considered]):
            if len(survivors) == self._width:
                break
            choice = self._with_log_probs(parent.consider(token), self._offers[parent].log_probs)
            choices = [*self._live[parent].choices, choice]
            hypothesis = Hypothesis(choices, total, total / len(choices) ** self._length_penalty)
            if not choice.finish_reason:
                survivors.append((parent, hypothesis))
            elif rank < self._width:
                self._finished.append(hypothesis)
        self._finished = sorted(self._finished, key=lambda done: -done.score)[: self._width]
        self._offers.clear()
        return survivors

    def _is_settled(self, best_live: Hypothesis) -> bool:
        return len(self._finished) == self._width and (
            bool(self.request.options.early_stopping) or best_live.score <= self._finished[-1].score
        )

    def _regroup(self, survivors: list[tuple[Branch, Hypothesis]]) -> None:
        children = Counter(parent for parent, _ in survivors)
        is_forked = {parent: count > 1 for parent, count in children.items()}
        for branch in self._live:
            branch.has_ended = branch not in children
        self._live = {}
        for parent, hypothesis in survivors:
            # The last child takes over the parent, and so writes in its page without a copy.
            children[parent] -= 1
            branch = self._fork(parent) if children[parent] else parent
            branch.take(hypothesis.choices[-1], is_forked[parent])
            branch.paused, branch.batch_slots = False, 1
            self._live[branch] = hypothesis

    def _agreed(self) -> list[Output]:
        """The new tokens that the best sequence will have, whichever beam it turns out to be."""
        rivals = [rival.choices[self._sent :] for rival in [*self._live.values(), *self._finished]]
        agreed = []
        for choices in zip(*rivals, strict=False):
            if any(choice.token != choices[0].token for choice in choices):
                break
            agreed.append(choices[0])
        self._sent += len(agreed)
        return [self._output(0, agreed)] if agreed else []

    def _results(self) -> list[Output]:
        for branch in self.branches:
            branch.has_ended = True
        outputs = []
        for index, best in enumerate(self._finished[: self.request.options.num_return_sequences]):
            outputs.append(self._output(index, best.choices[0 if index else self._sent :]))
            outputs[-1].beam_score = best.score
        return outputs
