"""The engine: requests go in at any time, and each `step` moves all of them on."""

import time

from nereid.engine.budget import PrefillBudget
from nereid.engine.generation import Generation
from nereid.engine.outputs import Output, Stats
from nereid.engine.pages import PagePool
from nereid.engine.rules import Rules
from nereid.engine.runner import Runner
from nereid.engine.scheduler import Scheduler, Sequence
from nereid.errors import InvalidRequest, Overloaded
from nereid.ops.interface import PAGE_SIZE
from nereid.options import Options
from nereid.settings import Settings
from nereid.text.tokenizer import Tokenizer


class Engine:
    """For one thread at a time."""

    def __init__(
        self, settings: Settings, runner: Runner, rules: Rules, tokenizer: Tokenizer | None
    ) -> None:
        self.runner = runner
        self.rules = rules
        self.tokenizer = tokenizer
        self._scheduler = Scheduler(PagePool(runner.page_count), PAGE_SIZE, settings.max_batch_size)
        self._budget = PrefillBudget(settings.max_prefill_tokens)
        self._capacity = settings.max_batch_size + settings.max_queue
        self._by_id: dict[str, Generation] = {}
        self._by_sequence: dict[Sequence, Generation] = {}
        self._generated_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._by_id)

    @property
    def full(self) -> bool:
        return len(self._by_id) >= self._capacity

    def submit(self, request_id: str, prompt: list[int], options: Options) -> None:
        """`request_id` must differ from that of every unfinished request."""
        request = self.rules.apply(prompt, options)
        if request.stop_words and not self.tokenizer:
            raise InvalidRequest("stop_words: the model has no tokenizer")
        if self.full:
            raise Overloaded(f"the queue is full: {self._capacity} requests are running or waiting")
        generation = Generation(request_id, request, self.tokenizer)
        self._by_id[request_id] = self._by_sequence[generation.sequence] = generation
        self._scheduler.add(generation.sequence)

    def cancel(self, request_id: str) -> bool:
        """Frees the request's pages. False if it has already ended."""
        generation = self._by_id.pop(request_id, None)
        if generation:
            del self._by_sequence[generation.sequence]
            self._scheduler.remove(generation.sequence)
        return generation is not None

    def step(self) -> list[Output]:
        step = self._scheduler.schedule(self._budget.tokens)
        if not step:
            return []
        started = time.perf_counter()
        try:
            logits = self.runner.collect(self.runner.submit(list(step.values())))
        except BaseException:
            self._scheduler.start_over()
            raise
        step_tokens = sum(len(segment.tokens) for segment in step.values())
        self._budget.record(step_tokens, time.perf_counter() - started)

        ready = [self._by_sequence[s] for s, segment in step.items() if segment.logit_rows]
        outputs = [generation.advance(row) for generation, row in zip(ready, logits, strict=True)]
        for output in outputs:
            self._generated_tokens += len(output.ids)
            if output.is_last:
                self.cancel(output.request_id)
        return outputs

    def stats(self) -> Stats:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return Stats(
            generated_tokens_total=self._generated_tokens,
            cached_tokens_total=scheduler.cached_tokens,
            preemptions_total=scheduler.preemptions,
            requests_running=len(scheduler.running),
            requests_waiting=len(scheduler.waiting),
            kv_pages_used=pool.page_count - pool.available,
            kv_pages=pool.page_count,
        )
