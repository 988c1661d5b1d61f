"""The engine: requests go in at any time, and each `step` moves all of them on."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs
from torch import Tensor

from nereid.engine.budget import PrefillBudget
from nereid.engine.outputs import Output, Stats
from nereid.engine.pages import PagePool
from nereid.engine.rules import Rules
from nereid.engine.runners.base import Runner
from nereid.engine.runners.batches import slot_of
from nereid.engine.scheduler import Scheduler, Segment
from nereid.engine.search.beams import Beams
from nereid.engine.search.branch import Branch
from nereid.engine.search.draws import Draw, Drawn
from nereid.engine.search.generation import Generation
from nereid.engine.search.grammar import Grammars
from nereid.engine.search.rows import Row
from nereid.engine.search.samples import Samples
from nereid.engine.speculation.drafter import Outcome
from nereid.engine.speculation.speculator import Speculator
from nereid.engine.tree import Tree
from nereid.engine.watch import Watch
from nereid.errors import NereidError, Overloaded
from nereid.options import Options
from nereid.settings import Settings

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
    tokens: int
    shares: list[Share]
    states: list[Tensor]
    drawn: Callable[[], list[Drawn]]


class Engine:
    """For one thread at a time."""

    def __init__(
        self,
        settings: Settings,
        runner: Runner,
        rules: Rules,
        grammars: Grammars,
        speculator: Speculator,
        watch: Watch,
    ) -> None:
        self.runner, self.rules, self.tokenizer = runner, rules, rules.tokenizer
        self._grammars, self._speculator, self._watch = grammars, speculator, watch
        pool = PagePool(runner.page_count, runner.can_reuse_prefixes)
        seats = settings.max_batch_size
        self._scheduler = Scheduler[Branch](pool, runner.page_size, seats, runner.can_chunk)
        self._budget = PrefillBudget(settings.max_prefill_tokens)
        self._capacity = settings.max_batch_size + settings.max_queue
        self._generations: dict[str, Generation] = {}
        self._guided: dict[str, Generation] = {}
        self._ahead: Flight | None = None
        self._collected_at = 0.0
        self._moves: list[tuple[int, int]] = []
        self._totals = Stats()

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    @property
    def full(self) -> bool:
        return len(self._generations) >= self._capacity

    def submit(self, request_id: str, prompt: list[int], options: Options) -> None:
        """`request_id` must differ from that of every unfinished request."""
        request = self.rules.apply(prompt, options)
        if self.full:
            raise Overloaded(f"the queue is full: {self._capacity} requests are running or waiting")
        kind, guide = options.guided_decoding_guide_type, options.guided_decoding_guide
        constraint = self._grammars.start(kind, guide) if kind else None
        root = Branch(request_id, request, self.tokenizer, constraint)
        generation = (Beams if request.beam_width > 1 else Samples)(root, self._scheduler)
        self._speculator.admit(root)
        self._generations[request_id] = generation
        if constraint:
            self._guided[request_id] = generation

    def cancel(self, request_id: str) -> None:
        """Frees the request's pages, unless it has already ended."""
        if generation := self._generations.get(request_id):
            for branch in generation.branches:
                branch.has_ended = True
            self._remove_ended(generation)

    def step(self) -> list[Output]:
        outputs = []
        for generation in list(self._guided.values()):
            try:
                generation.wake()
            except NereidError as error:
                outputs.append(self._fail(generation, error))
        try:
            flight, self._ahead = self._ahead, None
            if flight := flight or self._launch(self._scheduler.schedule(self._budget.tokens)):
                self._ahead = self._launch_ahead(flight)
                outputs += self._collect(flight)
            elif self.busy and not outputs:
                time.sleep(0.001)  # all are waiting for their grammars
        except BaseException:
            self._ahead = None
            self._scheduler.start_over()
            self._speculator.start_over()
            raise
        return outputs

    def stats(self) -> Stats:
        scheduler, pool = self._scheduler, self._scheduler.pool
        running = len({branch.request_id for branch in scheduler.running})
        return structs.replace(
            self._totals,
            cached_tokens_total=scheduler.cached_tokens,
            preemptions_total=scheduler.preemptions,
            late_shapes_total=self.runner.tally.late_shapes + self._speculator.late_shapes,
            requests_running=running,
            requests_waiting=len(self._generations) - running,
            kv_pages_used=pool.page_count - pool.available,
            kv_pages=pool.page_count,
        )

    def _launch(self, step: dict[Branch, Segment]) -> Flight | None:
        if not step:
            return None
        started, segments = time.perf_counter(), list(step.values())
        self._watch.before_step()
        for branch in step:
            self._generations[branch.request_id].note_scheduled(branch)
        shares = self._add_drafts(step)
        states = self.runner.submit(segments)
        drawn = self.runner.draw(self._draws(shares)) if self.runner.draws else list
        self._watch.after_step(segments, self.runner.tally)
        return Flight(started, sum(len(s.tokens) for s in segments), shares, states, drawn)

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
                branch.paused = branch.made == branch.request.max_tokens
        try:
            return self._launch(self._scheduler.plan(self._budget.tokens))
        finally:
            for branch, paused in zip(branches, was_paused, strict=True):
                branch.tokens.pop()
                branch.paused = paused

    def _is_self_contained(self, share: Share) -> bool:
        """Whether it needs nothing of the step but its token, and that only to pass it on."""
        branch = share.branch
        return branch.has_ended or (
            share.first_draw is not None
            and len(share.rows) == 1
            and not (share.draft or branch.follows_tokens)
        )

    def _add_drafts(self, step: dict[Branch, Segment]) -> list[Share]:
        drafts, shares, first_row = self._speculator.propose(step), [], 0
        for branch, segment in step.items():
            draft = drafts.get(branch)
            if not (draft and self._scheduler.reserve(branch, len(draft))):
                draft = NO_DRAFT
            rows = range(first_row, first_row + segment.output_rows)
            first_row = rows.stop + len(draft)
            caught_up = branch.computed == len(branch.tokens)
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
                    outputs.append(self._fail(generation, error))
        self.runner.move(self._moves)
        # A step that was launched ahead began when the one before it ended.
        started, self._collected_at = max(flight.started, self._collected_at), time.perf_counter()
        self._budget.record(flight.tokens, self._collected_at - started)
        self._grammars.renew_patience(self._collected_at - started)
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
        generation.details.num_steps += bool(share.logit_rows)
        if draft:
            path = self._keep_accepted(generation, branch, known, draft)

        def outcome() -> Outcome:
            kept_rows = [*rows, *(rows.stop + node for node in path)]
            return Outcome(known - len(rows), kept_rows, states, draft, path, logits)

        self._speculator.observe(branch, outcome)
        generation.report(outputs)
        self._totals.generated_tokens_total += sum(len(output.ids) for output in outputs)
        self._remove_ended(generation)
        return outputs

    def _keep_accepted(
        self, generation: Generation, branch: Branch, known: int, draft: Tree
    ) -> list[int]:
        """Moves the accepted nodes' keys and values to where a chain would have put them."""
        accepted = draft.follow(branch.tokens[known:])
        generation.details.num_drafted_tokens += len(draft)
        generation.details.num_accepted_tokens += len(accepted)
        self._totals.drafted_tokens_total += len(draft)
        self._totals.accepted_tokens_total += len(accepted)
        path = accepted[
            : len(branch.tokens) - known - 1
        ]  # the last token is always left to compute
        self._moves += [
            (slot_of(branch.pages, known + node), slot_of(branch.pages, known + depth))
            for depth, node in enumerate(path)
            if node != depth
        ]
        self._scheduler.settle(branch, known + len(path))
        branch.outputs_from = branch.computed
        return path

    def _fail(self, generation: Generation, error: NereidError) -> Output:
        self.cancel(generation.request_id)
        return Output.failure(generation.request_id, error)

    def _remove_ended(self, generation: Generation) -> None:
        for branch in generation.branches:
            if branch.has_ended:
                self._speculator.forget(branch)
        generation.remove_ended()
        if not generation.branches:
            del self._generations[generation.request_id]
            self._guided.pop(generation.request_id, None)
            if not self._generations:
                self._ahead = None
                self.runner.rest()
                self._watch.note_idle()
