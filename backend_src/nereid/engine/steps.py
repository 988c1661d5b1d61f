"""Launches each step, sometimes before the last has ended, and collects its results.

A step that is launched ahead is only a forward pass. Its tokens are drawn once the host has read
the last step's, which it does while the pass runs. So penalties and grammars know every token.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from nereid.engine.active import ActiveRequests, BranchRows
from nereid.engine.budget import PrefillBudget
from nereid.engine.monitor import StepMonitor
from nereid.engine.outputs import Output
from nereid.engine.runners.base import Runner
from nereid.engine.scheduler import Scheduler
from nereid.engine.search.branch import Branch
from nereid.engine.search.draws import Draw, Drawn
from nereid.engine.search.generation import Generation
from nereid.engine.sequence import Segment
from nereid.engine.speculation.speculator import Speculator
from nereid.engine.tree import DraftTree

NO_DRAFT = DraftTree()


@dataclass(slots=True)
class InFlightStep:
    """A step that has been launched, and whose results have not been read."""

    started: float
    rows: int  # how many decoding and draft tokens it has
    work: float  # its prompt tokens, weighted by `Scheduler.work_of`
    shares: list[BranchRows]
    states: list[Tensor]


def _allows_running_ahead(flight: InFlightStep) -> bool:
    """Whether the next step can start before the host has read this one's results."""
    for share in flight.shares:
        if share.first_draw is None or len(share.rows) != 1 or share.draft.tokens:
            return False
    return True


class Stepper:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler[Branch],
        speculator: Speculator,
        budget: PrefillBudget,
        monitor: StepMonitor,
    ) -> None:
        self.runner, self._scheduler, self._speculator = runner, scheduler, speculator
        self._budget, self._monitor = budget, monitor
        self.active = ActiveRequests(runner, scheduler, speculator)
        self.seconds = 0.0  # how long the last step took
        self.begun: list[Generation] = []  # the requests that the last `step` started
        self._ahead: InFlightStep | None = None
        self._is_working = False
        self._collected_at = 0.0

    def step(self) -> list[Output] | None:
        """Runs one step and gives its outputs, or None if nothing could run."""
        self.begun = []
        try:
            flight, self._ahead = self._ahead, None
            flight = flight or self._launch(self._scheduler.schedule(*self._limits()))
            if flight is None:
                return None
            drawn = self._draw(flight) if self.runner.can_draw else list
            self._ahead = self._launch_ahead(flight)
            return self._collect(flight, drawn)
        except BaseException:
            self._ahead = None
            self._scheduler.start_over()
            self._speculator.start_over()
            raise

    def note_if_idle(self) -> None:
        """Tells the runner and the monitor if no request is left. Call it after any has ended."""
        if self._is_working and not self.active:
            self._ahead, self._is_working = None, False
            self.runner.note_idle()
            self._monitor.note_idle()

    def _limits(self) -> tuple[int, float]:
        return self._budget.tokens, self._budget.work(self._scheduler.streams)

    def _launch(self, step: dict[Branch, Segment]) -> InFlightStep | None:
        if not step:
            return None
        started, segments = time.perf_counter(), list(step.values())
        self._is_working = True
        self._monitor.before_step()
        for branch in step:
            if (generation := self.active[branch.request_id]).note_scheduled(branch):
                self.begun.append(generation)
        chunks = [segment for segment in segments if len(segment.tokens) > 1]
        work = sum(len(chunk.tokens) * self._scheduler.work_of(chunk.cached) for chunk in chunks)
        shares = self._add_drafts(step)
        rows = len(segments) - len(chunks) + sum([len(share.draft.tokens) for share in shares])
        states = self.runner.submit(segments)
        self._monitor.after_step(segments, self.runner.shape_stats)
        return InFlightStep(started, rows, work, shares, states)

    def _launch_ahead(self, flight: InFlightStep) -> InFlightStep | None:
        """Starts the next step on tokens that are still on the device, if nothing needs them."""
        branches = [share.branch for share in flight.shares]
        if not (
            _allows_running_ahead(flight)
            and self.runner.can_draw
            and self._speculator.can_skip_drafts(branches)
        ):
            return None
        was_paused = [branch.paused for branch in branches]
        for share in flight.shares:
            branch = share.branch
            branch.tokens.append(~(share.first_draw or 0))
            branch.paused = branch.room < 0
            branch.is_tentative = branch.constraint is not None
        try:
            return self._launch(self._scheduler.plan(*self._limits()))
        finally:
            for branch, paused in zip(branches, was_paused, strict=True):
                branch.tokens.pop()
                branch.paused, branch.is_tentative = paused, False

    def _add_drafts(self, step: dict[Branch, Segment]) -> list[BranchRows]:
        drafts = self._speculator.propose(step, self._scheduler.draft_room)
        shares, first_row = [], 0
        for branch, segment in step.items():
            draft = drafts.get(branch, NO_DRAFT)
            rows = range(first_row, first_row + segment.output_rows)
            if not (draft.tokens and self._scheduler.add_draft(branch, segment, draft)):
                draft = NO_DRAFT
            first_row += segment.output_rows  # which now counts the draft's
            caught_up = branch.computed == len(branch.tokens) and not branch.request.embedding
            if rows:
                is_one_row = caught_up and segment.output_rows == 1
                logit_rows = rows if is_one_row else range(rows.stop - caught_up, first_row)
                shares.append(BranchRows(branch, branch.computed, draft, rows, logit_rows))
        return shares

    def _draw(self, flight: InFlightStep) -> Callable[[], list[Drawn]]:
        """Starts choosing the step's tokens on the device, for every branch that allows it."""
        draws: list[Draw] = []
        shares, flight.shares = flight.shares, []
        for share in shares:
            if (branch := share.branch).has_ended:
                continue
            if branch.paused and branch.constraint:  # it ran ahead, and its mask is late
                self._scheduler.take_back(branch)
                continue
            flight.shares.append(share)
            generation = self.active[branch.request_id]
            if (
                share.logit_rows
                and not (self._speculator.reads_logits(branch) or generation.scores_prompt)
                and (own := generation.draws(branch, share.logit_rows.start, share.draft))
            ):
                share.first_draw = len(draws)
                draws += own
        return self.runner.draw(draws)

    def _collect(self, flight: InFlightStep, drawn: Callable[[], list[Drawn]]) -> list[Output]:
        shares = [share for share in flight.shares if not share.branch.has_ended]
        on_host = [share for share in shares if share.first_draw is None]
        if wanted := [row for share in on_host for row in share.logit_rows]:
            logits = iter(self.runner.logits(wanted))
            for share in on_host:
                share.logits = [next(logits) for _ in share.logit_rows]
        outputs = self.active.advance(shares, flight.states, drawn())
        # A step that was launched ahead began when the one before it ended.
        started, self._collected_at = max(flight.started, self._collected_at), time.perf_counter()
        self.seconds = self._collected_at - started
        self._budget.record(flight.rows, flight.work, self.seconds)
        return outputs
