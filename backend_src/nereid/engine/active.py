"""The unfinished requests, and what a step's results do to each."""

import sys
from collections import defaultdict
from dataclasses import dataclass, field

from torch import Tensor

from nereid.engine.outputs import Output, Stats
from nereid.engine.runners.base import Runner
from nereid.engine.runners.batches import slot_of
from nereid.engine.scheduler import Scheduler
from nereid.engine.search.branch import Branch
from nereid.engine.search.draws import Drawn
from nereid.engine.search.generation import Generation
from nereid.engine.search.rows import Row
from nereid.engine.speculation.drafter import StepOutcome
from nereid.engine.speculation.speculator import Speculator
from nereid.engine.tree import DraftTree
from nereid.errors import NereidError

# To bound their memory, the logits for a prompt's log probabilities are made in blocks of rows.
SCORED_AT_ONCE = 48


@dataclass(slots=True)
class BranchRows:
    """One branch's part of a step's results."""

    branch: Branch
    known: int  # how many of its tokens are computed after the step, without the draft
    draft: DraftTree
    rows: range  # its known tokens' rows in the step's states; the draft's follow them
    logit_rows: range  # empty if the branch has not caught up
    first_draw: int | None = None  # the index of its first draw in the step, if the device samples
    logits: list[Row] = field(default_factory=list)  # filled only if the host samples

    def outcome(self, states: list[Tensor], path: list[int]) -> StepOutcome:
        kept_rows = [*self.rows, *(self.rows.stop + node for node in path)]
        return StepOutcome(
            self.known - len(self.rows), kept_rows, states, self.draft, path, self.logits
        )


class ActiveRequests(dict[str, Generation]):
    """The search of each unfinished request, by request id."""

    def __init__(
        self, runner: Runner, scheduler: Scheduler[Branch], speculator: Speculator
    ) -> None:
        super().__init__()
        self._runner, self._scheduler, self._speculator = runner, scheduler, speculator
        self.totals = Stats()
        self._moves: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by page table

    def advance(
        self, shares: list[BranchRows], states: list[Tensor], drawn: list[Drawn]
    ) -> list[Output]:
        """Gives each branch its results. An error in one ends only that branch's request."""
        outputs = []
        self._moves.clear()
        for share in shares:
            if generation := self.get(share.branch.request_id):
                try:
                    outputs += self._advance(generation, share, states, drawn)
                except NereidError as error:
                    outputs.append(self.fail(generation, error))
        for table, moves in self._moves.items():
            self._runner.move(table, moves)
        self._speculator.after_step()
        return outputs

    def end(self, generation: Generation) -> None:
        for branch in generation.branches:
            branch.has_ended = True
        self._remove_ended(generation)

    def fail(self, generation: Generation, error: NereidError) -> Output:
        self.end(generation)
        return Output.failure(generation.request_id, error)

    def _advance(
        self, generation: Generation, share: BranchRows, states: list[Tensor], drawn: list[Drawn]
    ) -> list[Output]:
        branch, known, draft, rows = share.branch, share.known, share.draft, share.rows
        branch.outputs_from = known
        if share.first_draw is None and generation.scores_prompt:
            # A drafter may have asked for rows that were scored before a preemption.
            scored = len(generation.request.prompt) - 1 - len(generation.unscored_prompt())
            unscored = rows[scored - (known - len(rows)) :][: len(generation.unscored_prompt())]
            for first in range(0, len(unscored), SCORED_AT_ONCE):
                block = unscored[first : first + SCORED_AT_ONCE]
                generation.score_prompt(list(self._runner.logits(block)))

        outputs, path = [], []
        if share.first_draw is not None:
            own = drawn[share.first_draw : share.first_draw + len(share.logit_rows)]
            outputs = generation.take(branch, own, draft)
        elif share.logits:
            outputs = generation.advance(branch, share.logits, draft)
        elif branch.request.embedding:
            outputs = generation.pool(
                branch, self._runner.states(rows), known == len(branch.tokens)
            )
        generation.details.num_steps += bool(share.logit_rows)
        if draft.tokens:
            path = self._keep_accepted(generation, branch, known, draft)
        if self._speculator.is_watching(branch):
            self._speculator.observe(branch, share.outcome(states, path))
        generation.report(outputs)
        for output in outputs:
            self.totals.generated_tokens_total += len(output.ids)
        if branch.has_ended or len(generation.branches) > 1:
            self._remove_ended(generation)
        if generation.request.window:
            self._slide_window(generation)
        return outputs

    def _keep_accepted(
        self, generation: Generation, branch: Branch, known: int, draft: DraftTree
    ) -> list[int]:
        """Moves the accepted nodes' keys and values to where a chain would have put them."""
        accepted = draft.follow(branch.tokens[known:])
        generation.details.num_drafted_tokens += len(draft)
        generation.details.num_accepted_tokens += len(accepted)
        self.totals.drafted_tokens_total += len(draft)
        self.totals.accepted_tokens_total += len(accepted)
        # The last token is always left to compute.
        path = accepted[: len(branch.tokens) - known - 1]
        for depth, node in enumerate(path):
            for number, table in enumerate(branch.tables if node != depth else []):
                move = slot_of(table, known + node), slot_of(table, known + depth)
                self._moves[number].append(move)
        self._scheduler.settle(branch, path)
        branch.outputs_from = branch.computed
        return path

    def _slide_window(self, generation: Generation) -> None:
        """Shortens branches that outgrew the attention window, and requeues them to recompute."""
        for branch in generation.branches:
            if branch.room < 0:
                self._scheduler.restart(branch)
                self._speculator.forget(branch)
                branch.forget_excess()
                branch.outputs_from, branch.needs_all_outputs = sys.maxsize, False
                self._speculator.admit(branch)

    def _remove_ended(self, generation: Generation) -> None:
        for branch in generation.branches:
            if branch.has_ended:
                self._speculator.forget(branch)
        generation.remove_ended()
        if not generation.branches:
            del self[generation.request_id]
