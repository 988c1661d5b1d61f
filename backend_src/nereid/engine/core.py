"""The engine: requests go in at any time, and each `step` moves all of them on."""

import time
from dataclasses import dataclass

import torch
from msgspec import structs
from torch import Tensor

from nereid.engine.budget import PrefillBudget
from nereid.engine.outputs import Output, Stats
from nereid.engine.pages import PagePool
from nereid.engine.rules import Rules
from nereid.engine.runner import Runner, slot_of
from nereid.engine.scheduler import Scheduler, Segment
from nereid.engine.search.beams import Beams
from nereid.engine.search.branch import Branch
from nereid.engine.search.generation import Generation
from nereid.engine.search.grammar import Grammars
from nereid.engine.search.rows import Row
from nereid.engine.search.samples import Samples
from nereid.engine.speculation.drafter import Outcome
from nereid.engine.speculation.speculator import Speculator
from nereid.engine.tree import Tree
from nereid.errors import NereidError, Overloaded
from nereid.ops.interface import PAGE_SIZE
from nereid.options import Options
from nereid.settings import Settings

# A prompt's logits are made this many rows at a time.
SCORED_AT_ONCE = 48


@dataclass(slots=True)
class Share:
    """One branch's part of a step's results."""

    branch: Branch
    draft: Tree
    rows: range  # of the states: those of known tokens, without the draft's after them
    logit_rows: range  # empty if the branch has not caught up


class Engine:
    """For one thread at a time."""

    def __init__(
        self,
        settings: Settings,
        runner: Runner,
        rules: Rules,
        grammars: Grammars,
        speculator: Speculator,
    ) -> None:
        self.runner, self.rules, self.tokenizer = runner, rules, rules.tokenizer
        self._grammars, self._speculator = grammars, speculator
        pool = PagePool(runner.page_count)
        self._scheduler = Scheduler[Branch](pool, PAGE_SIZE, settings.max_batch_size)
        self._budget = PrefillBudget(settings.max_prefill_tokens)
        self._capacity = settings.max_batch_size + settings.max_queue
        self._generations: dict[str, Generation] = {}
        self._guided: dict[str, Generation] = {}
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
            if step := self._scheduler.schedule(self._budget.tokens):
                outputs += self._run(step)
            elif self.busy and not outputs:
                time.sleep(0.001)  # all are waiting for their grammars
        except BaseException:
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
            requests_running=running,
            requests_waiting=len(self._generations) - running,
            kv_pages_used=pool.page_count - pool.available,
            kv_pages=pool.page_count,
        )

    def _run(self, step: dict[Branch, Segment]) -> list[Output]:
        started, self._moves = time.perf_counter(), []
        for branch in step:
            self._generations[branch.request_id].note_scheduled(branch)
        shares = self._add_drafts(step)
        states = self.runner.submit(list(step.values()))
        wanted = [row for share in shares for row in share.logit_rows]
        all_logits = iter(
            self.runner.logits(states[0] if len(wanted) == len(states[0]) else states[0][wanted])
        )
        outputs = []
        for share in shares:
            logits = [next(all_logits) for _ in share.logit_rows]
            if generation := self._generations.get(share.branch.request_id):
                try:
                    outputs += self._advance(generation, share, states, logits)
                except NereidError as error:
                    outputs.append(self._fail(generation, error))
        self.runner.move(self._moves)
        step_tokens = sum(len(segment.tokens) for segment in step.values())
        seconds = time.perf_counter() - started
        self._budget.record(step_tokens, seconds)
        self._grammars.renew_patience(seconds)
        return outputs

    def _add_drafts(self, step: dict[Branch, Segment]) -> list[Share]:
        drafts, shares, first_row = self._speculator.propose(step), [], 0
        for branch, segment in step.items():
            draft = drafts.get(branch)
            if not (draft and self._scheduler.reserve(branch, len(draft))):
                draft = Tree()
            rows = range(first_row, first_row + segment.output_rows)
            first_row = rows.stop + len(draft)
            caught_up = branch.computed == len(branch.tokens)
            if rows:
                shares.append(Share(branch, draft, rows, range(rows.stop - caught_up, first_row)))
            segment.tokens += draft.tokens
            segment.parents = draft.parents
            segment.output_rows += len(draft)
        return shares

    def _advance(
        self, generation: Generation, share: Share, states: list[Tensor], logits: list[Row]
    ) -> list[Output]:
        branch, draft, rows = share.branch, share.draft, share.rows
        known = branch.outputs_from = branch.computed
        if unscored := rows[: len(generation.unscored_prompt())]:
            for block in torch.split(states[0][unscored.start : unscored.stop], SCORED_AT_ONCE):
                generation.score_prompt(list(self.runner.logits(block)))

        outputs, path = [], []
        if logits:
            outputs = generation.advance(branch, logits, draft)
            generation.details.num_steps += 1
        if draft:
            path = self._keep_accepted(generation, branch, known, draft)
        kept_rows = [*rows, *(rows.stop + node for node in path)]
        outcome = Outcome(known - len(rows), kept_rows, states, draft, path, logits)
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
