"""One step: its launch, and what its results do to each request."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from nereid.engine.budget import PrefillBudget
from nereid.engine.outputs import Output, Stats
from nereid.engine.runners.base import Runner
from nereid.engine.runners.batches import slot_of
from nereid.engine.scheduler import Scheduler, Segment
from nereid.engine.search.branch import Branch
from nereid.engine.search.draws import Draw, Drawn
from nereid.engine.search.generation import Generation
from nereid.engine.search.rows import Row
from nereid.engine.speculation.drafter import Outcome
from nereid.engine.speculation.speculator import Speculator
from nereid.engine.tree import Tree
from nereid.engine.watch import Watch
from nereid.errors import NereidError

# A prompt's logits are made this many rows at a time.
SCORED_AT_ONCE = 48
NO_DRAFT = Tree()


@dataclass(slots=True)
class Share:
    """One branch's part of a step's results."""

    branch: Branch
    known: int  # its tokens that the step has computed
    draft: Tree
    rows: range  # of the states: those of known tokens, without the draft's after them
    logit_rows: range  # empty if the branch has not caught up
    first_draw: int | None = None  # if the device chooses its tokens


@dataclass(slots=True)
class Flight:
    """A step that has been launched, and whose results have not been read."""

    started: float
    rows: int  # of decoding and drafts
    work: float  # on prompts
    shares: list[Share]
    states: list[Tensor]
    drawn: Callable[[], list[Drawn]]


class Stepper:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler[Branch],
        speculator: Speculator,
        budget: PrefillBudget,
        watch: Watch,
        generations: dict[str, Generation],
    ) -> None:
        self.runner, self._scheduler, self._speculator = runner, scheduler, speculator
        self._budget, self._watch, self._generations = budget, watch, generations
        self.totals = Stats()
        self.seconds = 0.0  # that the last step took
        self.begun: list[Generation] = []  # whose first step the last call launched
        self._ahead: Flight | None = None
        self._collected_at = 0.0
        self._moves: list[tuple[int, int]] = []

    def step(self) -> list[Output] | None:
        """None if nothing could run."""
        self.begun = []
        try:
            flight, self._ahead = self._ahead, None
            flight = flight or self._launch(self._scheduler.schedule(*self._limits()))
            if flight is None:
                return None
            self._ahead = self._launch_ahead(flight)
            return self._collect(flight)
        except BaseException:
            self._ahead = None
            self._scheduler.start_over()
            self._speculator.start_over()
            raise

    def end(self, generation: Generation) -> None:
        for branch in generation.branches:
            branch.has_ended = True
        self._remove_ended(generation)

    def fail(self, generation: Generation, error: NereidError) -> Output:
        self.end(generation)
        return Output.failure(generation.request_id, error)

    def _limits(self) -> tuple[int, float]:
        return self._budget.tokens, self._budget.work(self._scheduler.streams)

    def _launch(self, step: dict[Branch, Segment]) -> Flight | None:
        if not step:
            return None
        started, segments = time.perf_counter(), list(step.values())
        self._watch.before_step()
        for branch in step:
            if (generation := self._generations[branch.request_id]).note_scheduled(branch):
                self.begun.append(generation)
        chunks = [segment for segment in segments if len(segment.tokens) > 1]
        work = sum(len(chunk.tokens) * self._scheduler.work_of(chunk.cached) for chunk in chunks)
        shares = self._add_drafts(step)
        rows = len(segments) - len(chunks) + sum(len(share.draft) for share in shares)
        states = self.runner.submit(segments)
        drawn = self.runner.draw(self._draws(shares)) if self.runner.draws else list
        self._watch.after_step(segments, self.runner.tally)
        return Flight(started, rows, work, shares, states, drawn)

    def _launch_ahead(self, flight: Flight) -> Flight | None:
        """Starts the next step on tokens that are still on the device, if nothing needs them."""
        branches = [share.branch for share in flight.shares if not share.branch.has_ended]
        if not (
            self.runner.draws
            and all(map(self._is_self_contained, flight.shares))
            and self._speculator.can_spare(branches)
        ):
            return None
        was_paused = [branch.paused for branch in branches]
        for share in flight.shares:
            if not (branch := share.branch).has_ended:
                branch.tokens.append(~(share.first_draw or 0))
                branch.paused = branch.room < 0
        try:
            return self._launch(self._scheduler.plan(*self._limits()))
        finally:
            for branch, paused in zip(branches, was_paused, strict=True):
                branch.tokens.pop()
                branch.paused = paused

    def _is_self_contained(self, share: Share) -> bool:
        """Whether it needs nothing of the step but its token, and that only to pass it on."""
        branch = share.branch
        if share.draft:  # even a cancelled one's draws may push the others' off the device
            return False
        return branch.has_ended or (
            share.first_draw is not None and len(share.rows) == 1 and not branch.follows_tokens
        )

    def _add_drafts(self, step: dict[Branch, Segment]) -> list[Share]:
        drafts, shares, first_row = self._speculator.propose(step), [], 0
        for branch, segment in step.items():
            draft = drafts.get(branch)
            if not (draft and self._scheduler.reserve(branch, len(draft))):
                draft = NO_DRAFT
            rows = range(first_row, first_row + segment.output_rows)
            first_row = rows.stop + len(draft)
            caught_up = branch.computed == len(branch.tokens) and not branch.request.embedding
            if rows:
                logit_rows = range(rows.stop - caught_up, first_row)
                shares.append(Share(branch, branch.computed, draft, rows, logit_rows))
            segment.tokens += draft.tokens
            segment.parents = draft.parents
            segment.output_rows += len(draft)
        return shares

    def _draws(self, shares: list[Share]) -> list[Draw]:
        draws: list[Draw] = []
        for share in shares:
            branch, generation = share.branch, self._generations[share.branch.request_id]
            if (
                share.logit_rows
                and not (self._speculator.reads_logits(branch) or generation.scores_prompt)
                and (own := generation.draws(branch, share.logit_rows.start, share.draft))
            ):
                share.first_draw = len(draws)
                draws += own
        return draws

    def _collect(self, flight: Flight) -> list[Output]:
        shares = [share for share in flight.shares if not share.branch.has_ended]
        wanted = [row for share in shares if share.first_draw is None for row in share.logit_rows]
        all_logits, drawn = iter(self.runner.logits(wanted) if wanted else ()), flight.drawn()
        outputs, self._moves = [], []
        for share in shares:
            logits = [next(all_logits) for _ in share.logit_rows if share.first_draw is None]
            if generation := self._generations.get(share.branch.request_id):
                try:
                    outputs += self._advance(generation, share, flight.states, logits, drawn)
                except NereidError as error:
                    outputs.append(self.fail(generation, error))
        self.runner.move(self._moves)
        # A step that was launched ahead began when the one before it ended.
        started, self._collected_at = max(flight.started, self._collected_at), time.perf_counter()
        self.seconds = self._collected_at - started
        self._budget.record(flight.rows, flight.work, self.seconds)
        return outputs

    def _advance(
        self,
        generation: Generation,
        share: Share,
        states: list[Tensor],
        logits: list[Row],
        drawn: list[Drawn],
    ) -> list[Output]:
        branch, known, draft, rows = share.branch, share.known, share.draft, share.rows
        branch.outputs_from = known
        if generation.scores_prompt:
            unscored = rows[: len(generation.unscored_prompt())]
            for first in range(0, len(unscored), SCORED_AT_ONCE):
                block = unscored[first : first + SCORED_AT_ONCE]
                generation.score_prompt(list(self.runner.logits(block)))

        outputs, path = [], []
        if share.first_draw is not None:
            own = drawn[share.first_draw : share.first_draw + len(share.logit_rows)]
            outputs = generation.take(branch, own, draft)
        elif logits:
            outputs = generation.advance(branch, logits, draft)
        elif branch.request.embedding:
            outputs = generation.pool(branch, self.runner.states(rows), known == len(branch.tokens))
        generation.details.num_steps += bool(share.logit_rows)
        if draft:
            path = self._keep_accepted(generation, branch, known, draft)

        def outcome() -> Outcome:
            kept_rows = [*rows, *(rows.stop + node for node in path)]
            return Outcome(known - len(rows), kept_rows, states, draft, path, logits)

        self._speculator.observe(branch, outcome)
        generation.report(outputs)
        self.totals.generated_tokens_total += sum(len(output.ids) for output in outputs)
        self._remove_ended(generation)
        if generation.request.window:
            self._slide_window(generation)
        return outputs

    def _keep_accepted(
        self, generation: Generation, branch: Branch, known: int, draft: Tree
    ) -> list[int]:
        """Moves the accepted nodes' keys and values to where a chain would have put them."""
        accepted = draft.follow(branch.tokens[known:])
        generation.details.num_drafted_tokens += len(draft)
        generation.details.num_accepted_tokens += len(accepted)
        self.totals.drafted_tokens_total += len(draft)
        self.totals.accepted_tokens_total += len(accepted)
        # The last token is always left to compute.
        path = accepted[: len(branch.tokens) - known - 1]
        self._moves += [
            (slot_of(table, known + node), slot_of(table, known + depth))
            for table in branch.tables
            for depth, node in enumerate(path)
            if node != depth
        ]
        self._scheduler.settle(branch, known + len(path))
        branch.outputs_from = branch.computed
        return path

    def _slide_window(self, generation: Generation) -> None:
        """What is kept is computed afresh, so that its positions stay within the context."""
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
            del self._generations[generation.request_id]
            if not self._generations:
                self._ahead = None
                self.runner.rest()
                self._watch.note_idle()
