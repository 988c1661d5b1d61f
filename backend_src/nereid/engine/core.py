"""The engine: requests go in at any time, and each `step` moves all of them on."""

import time

from msgspec import structs

from nereid.engine.budget import PrefillBudget
from nereid.engine.outputs import Output, Stats
from nereid.engine.pages import PagePool
from nereid.engine.rules import Request, Rules
from nereid.engine.runners.base import Runner
from nereid.engine.scheduler import Scheduler
from nereid.engine.search.beams import Beams
from nereid.engine.search.branch import Branch
from nereid.engine.search.embedding import Embedding
from nereid.engine.search.generation import Generation
from nereid.engine.search.grammar import Grammars
from nereid.engine.search.samples import Samples
from nereid.engine.speculation.speculator import Speculator
from nereid.engine.steps import Stepper
from nereid.engine.updates import NewWeights, Planner, Updates
from nereid.engine.watch import Watch
from nereid.errors import NereidError, Overloaded
from nereid.options import EmbeddingOptions, Options
from nereid.settings import Settings


class Engine:
    """For one thread at a time. A `request_id` must differ from every unfinished request's."""

    def __init__(
        self,
        settings: Settings,
        runner: Runner,
        rules: Rules,
        grammars: Grammars,
        speculator: Speculator,
        watch: Watch,
        plan_update: Planner,
    ) -> None:
        self.runner, self.rules, self.tokenizer = runner, rules, rules.tokenizer
        self._grammars, self._speculator, self._watch = grammars, speculator, watch
        pool = PagePool(runner.page_count, runner.can_reuse_prefixes)
        self._scheduler = scheduler = Scheduler[Branch](
            pool, runner.page_size, settings.max_batch_size, runner.can_chunk, runner.windows
        )
        self._capacity = settings.max_batch_size + settings.max_queue
        self._generations: dict[str, Generation] = {}
        self._guided: list[Generation] = []
        budget = PrefillBudget(settings.max_prefill_tokens)
        self._stepper = Stepper(runner, scheduler, speculator, budget, watch, self._generations)
        self._updates = Updates(settings, scheduler, plan_update)

    @property
    def busy(self) -> bool:
        return bool(self._generations) or self._updates.request_id is not None

    @property
    def full(self) -> bool:
        return len(self._generations) >= self._capacity

    def submit(self, request_id: str, prompt: list[int], options: Options) -> None:
        self.accept(request_id, self.rules.apply(prompt, options))

    def embed(self, request_id: str, prompt: list[int], how: EmbeddingOptions) -> None:
        self.accept(request_id, self.rules.apply_to_embedding(prompt, how))

    def accept(self, request_id: str, request: Request) -> None:
        """For one that the rules have already made."""
        if self.full:
            raise Overloaded(f"the queue is full: {self._capacity} requests are running or waiting")
        kind, guide = (
            request.options.guided_decoding_guide_type,
            request.options.guided_decoding_guide,
        )
        constraint = self._grammars.start(kind, guide) if kind else None
        root = Branch(request_id, request, self.tokenizer, constraint)
        search = Embedding if request.embedding else Beams if request.beam_width > 1 else Samples
        generation = self._generations[request_id] = search(root, self._scheduler)
        self._speculator.admit(root)
        if constraint:
            self._guided.append(generation)

    def update(self, request_id: str, weights: NewWeights) -> None:
        """Refuses at once, or else ends with an output that has the new version.

        Requests that have begun finish first, and the others wait for the new weights.
        """
        self._updates.begin(request_id, weights)

    def cancel(self, request_id: str) -> None:
        """Frees the request's pages, unless it has already ended."""
        self._updates.cancel(request_id)
        if generation := self._generations.get(request_id):
            self._stepper.end(generation)

    def step(self) -> list[Output]:
        outputs = self._updates.advance()
        self._guided = [generation for generation in self._guided if generation.branches]
        for generation in self._guided:
            try:
                generation.wake()
            except NereidError as error:
                outputs.append(self._stepper.fail(generation, error))
        if (made := self._stepper.step()) is not None:
            self._grammars.renew_patience(self._stepper.seconds)
            outputs += made
        elif self.busy and not outputs:
            time.sleep(0.001)  # all are waiting for their grammars
        for output in outputs:
            output.weights_version = self._updates.version
        return outputs

    def stats(self) -> Stats:
        scheduler, pool = self._scheduler, self._scheduler.pool
        running = len({branch.request_id for branch in scheduler.running})
        return structs.replace(
            self._stepper.totals,
            cached_tokens_total=scheduler.cached_tokens,
            preemptions_total=scheduler.preemptions,
            late_shapes_total=self.runner.tally.late_shapes + self._speculator.late_shapes,
            requests_running=running,
            requests_waiting=len(self._generations) - running,
            kv_pages_used=pool.page_count - pool.available,
            kv_pages=pool.page_count,
        )
