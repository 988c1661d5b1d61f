"""Greedy and sampled replies, and the one verifier of drafts.

A token is chosen just as it would be without a draft. If the draft has that token, its logits are
already there, and the next is chosen from them. So a draft changes only how many steps it takes.
"""

import math
from collections.abc import Callable, Sequence

from msgspec import structs

from nereid.engine.outputs import Output
from nereid.engine.scheduler import Scheduler
from nereid.engine.search.branch import Branch, TokenChoice
from nereid.engine.search.draws import Draw, Drawn
from nereid.engine.search.generation import Generation, dead_end
from nereid.engine.search.rows import Row, log_softmax
from nereid.engine.search.sampling import Sampler
from nereid.engine.tree import ROOT, DraftTree
from nereid.ops.cutoffs import GREEDY


class Samples(Generation):
    def __init__(self, root: Branch, scheduler: Scheduler[Branch]) -> None:
        super().__init__(root, scheduler)
        options = self.request.options
        self._sampler = Sampler(options, self.request.seed)
        self._wants_log_probs = options.return_log_probs or options.num_top_log_probs > 0

    def advance(self, branch: Branch, logits: Sequence[Row], draft: DraftTree) -> list[Output]:
        if branch.batch_slots == 1 and not (
            draft.tokens or self._wants_log_probs or branch.constraint
        ):
            return [self._take_one(branch, self._sample(branch, logits[0]), draft)]
        # Forking waits until now, so that the prompt is computed once and its pages are shared.
        siblings = [branch, *(self._fork(branch) for _ in range(branch.batch_slots - 1))]
        for index, sibling in enumerate(siblings[1:], 1):
            sibling.index = index
        return [
            self._extend(sibling, lambda b, row: self._choose(b, logits[row]), draft, len(siblings))
            for sibling in siblings
        ]

    def draws(self, branch: Branch, first_row: int, draft: DraftTree) -> list[Draw] | None:
        if branch.batch_slots > 1 or self.request.draft_logits is not None:
            return None
        sampler, position = self._sampler, branch.length
        cutoffs = GREEDY if branch.constraint and branch.must_end else sampler.cutoffs
        chance = sampler.chance(branch.index, position)
        draws = [Draw(first_row, cutoffs, chance, branch.edits(), self._wants_log_probs)]
        if not draft.tokens:
            return draws
        if branch.constraint:  # a node's mask is made only once the node has been accepted
            return None
        positions = [position]
        for parent, edits in zip(draft.parents, branch.draft_edits(draft), strict=True):
            positions.append(positions[parent + 1] + 1)
            chance = sampler.chance(branch.index, positions[-1])
            draws.append(
                Draw(first_row + len(draws), cutoffs, chance, edits, self._wants_log_probs)
            )
        return draws

    def take(self, branch: Branch, drawn: Sequence[Drawn], draft: DraftTree) -> list[Output]:
        if not (draft.tokens or self._wants_log_probs) and drawn[0].token >= 0:
            return [self._take_one(branch, drawn[0].token, draft)]
        return [self._extend(branch, lambda b, row: self._accept(b, drawn[row]), draft, 1)]

    def _take_one(self, branch: Branch, token: int, no_draft: DraftTree) -> Output:
        if branch.take_if_uneventful(token):
            return Output(self.request_id, branch.index, [token])
        return self._extend(branch, lambda b, _: b.consider(token), no_draft, 1)

    def _extend(
        self,
        branch: Branch,
        choose: Callable[[Branch, int], TokenChoice],
        draft: DraftTree,
        siblings: int,
    ) -> Output:
        choices: list[TokenChoice] = []
        node: int | None = ROOT
        while node is not None and not branch.has_ended and branch.is_ready:
            choice = choose(branch, node + 1)
            branch.take(choice, is_forked=siblings > 1)
            branch.has_ended = bool(choice.finish_reason)
            choices.append(choice)
            node = draft.child(node, choice.token)
        return self._output(branch.index, choices)

    def _accept(self, branch: Branch, drawn: Drawn) -> TokenChoice:
        if drawn.token < 0:
            raise dead_end(drawn)
        choice = branch.consider(drawn.token)
        if not self._wants_log_probs:
            return choice
        tops = (drawn.alternatives or [])[: self.request.options.num_top_log_probs]
        return structs.replace(choice, log_prob=drawn.log_prob, alternatives=tops)

    def _choose(self, branch: Branch, logits: Row) -> TokenChoice:
        choice = branch.consider(self._sample(branch, logits))
        return (
            self._with_log_probs(choice, log_softmax(logits)) if self._wants_log_probs else choice
        )

    def _sample(self, branch: Branch, logits: Row) -> int:
        proposal, drawn_from = None, self.request.draft_logits
        if drawn_from is not None and (supplied := branch.supplied_draft()):
            proposal = supplied[0], drawn_from[branch.generated]
        scores = branch.scores(logits)
        token = self._sampler.choose(scores, branch.index, branch.length, proposal)
        if not math.isfinite(scores[token]):
            raise dead_end(logits)
        return token
