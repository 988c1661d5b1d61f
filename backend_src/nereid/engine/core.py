"""The engine: requests go in at any time, and each `step` moves all of them on."""

import time

from msgspec import structs

from nereid.engine.budget import PrefillBudget
from nereid.engine.deadlines import Deadlines
from nereid.engine.images.encoder import ImageEncoder
from nereid.engine.lora.adapter import LoraUsage
from nereid.engine.lora.slots import LoraSlots
from nereid.engine.monitor import StepMonitor
from nereid.engine.outputs import KV_BLOCK_TOKENS, Output, Stats
from nereid.engine.request import Request
from nereid.engine.runners.base import Runner
from nereid.engine.scheduler import Scheduler
from nereid.engine.search.beams import Beams
from nereid.engine.search.branch import Branch
from nereid.engine.search.generation import Generation
from nereid.engine.search.grammar import Grammars
from nereid.engine.search.pooling import Pooling
from nereid.engine.search.samples import Samples
from nereid.engine.search.thoughts import start_constraint
from nereid.engine.speculation.speculator import Speculator
from nereid.engine.steps import Stepper
from nereid.engine.updates import NewWeights, UpdatePlanner, WeightUpdater
from nereid.engine.validator import RequestValidator
from nereid.errors import NereidError, Overloaded
from nereid.options import EmbeddingOptions, Options
from nereid.settings import Settings
from nereid.text.images import ImageFile


class Engine:
    """Only one thread may use it at a time. No two unfinished requests may share an id."""

    def __init__(
        self,
        settings: Settings,
        runner: Runner,
        scheduler: Scheduler[Branch],
        budget: PrefillBudget,
        validator: RequestValidator,
        grammars: Grammars,
        speculator: Speculator,
        monitor: StepMonitor,
        plan_update: UpdatePlanner,
        images: ImageEncoder | None = None,
    ) -> None:
        self.runner, self.validator, self.tokenizer = runner, validator, validator.tokenizer
        self._grammars, self._speculator, self._monitor = grammars, speculator, monitor
        self._scheduler, self._images = scheduler, images
        self.batch_size, self.findings = settings.batch_size, monitor.device.findings
        self._capacity = settings.batch_size + settings.max_queue
        # An ordered set of the requests that may be paused for a grammar or a LoRA slot.
        self._to_wake: dict[Generation, None] = {}
        self._deadlines = Deadlines()
        self._displaced: dict[str, Output] = {}  # failures that the next step reports
        self._stepper = Stepper(runner, scheduler, speculator, budget, monitor)
        self._active = self._stepper.active
        self._updates = WeightUpdater(settings, scheduler, plan_update)
        self.lora_slots = LoraSlots(runner)
        self.lora_slots.preload(list(validator.loras.adapters.values()))

    @property
    def busy(self) -> bool:
        return bool(self._active or self._displaced) or self._updates.request_id is not None

    @property
    def has_begun_any(self) -> bool:
        """Whether any unfinished request has been part of a step."""
        return self._scheduler.has_begun_any()

    @property
    def just_begun(self) -> dict[str, float]:
        """The requests that left the queue in the last step, and when, by time.monotonic."""
        return {
            each.request_id: each.request.received + each.details.queue_ms / 1000
            for each in self._stepper.begun
        }

    @property
    def full(self) -> bool:
        return len(self._active) >= self._capacity

    def submit(
        self,
        request_id: str,
        prompt: list[int],
        options: Options,
        group: str = "",
        images: tuple[ImageFile, ...] = (),
    ) -> None:
        """Checks a request and queues it. For fairness, the requests of a `group` count as one."""
        self.accept(request_id, self.validator.apply(prompt, options, images), group)

    def embed(
        self, request_id: str, prompt: list[int], how: EmbeddingOptions, group: str = ""
    ) -> None:
        self.accept(request_id, self.validator.apply_to_embedding(prompt, how), group)

    def accept(self, request_id: str, request: Request, group: str = "") -> None:
        """As `submit`, for a request that the validator has already checked."""
        if request.images and self._images:
            self._images.check_room(request, (each.request for each in self._active.values()))
        displaced = self._least_urgent(request) if self.full else None
        constraint = start_constraint(request_id, request, self._grammars, self.tokenizer)
        if displaced:
            error = Overloaded("the queue is full, and a more urgent request took this one's place")
            self._displaced[displaced.request_id] = self._active.fail(displaced, error)
            self._release(displaced.request_id)
        root = Branch(request_id, request, self.tokenizer, constraint)
        search = Pooling if request.embedding else Beams if request.beam_width > 1 else Samples
        if group:
            self._scheduler.waiting.groups[root] = group
        generation = self._active[request_id] = search(root, self._scheduler)
        self._speculator.admit(root)
        self._deadlines.add(request_id, request.received, request.options.deadline_ms)
        if request.lora:
            self.lora_slots.admit(generation)
        if constraint:
            self._to_wake[generation] = None

    def update(self, request_id: str, weights: NewWeights) -> None:
        """Begins to replace the weights, or raises. A later step's output has the new version.

        Requests that have begun finish first, and the others wait for the new weights.
        """
        self._updates.begin(request_id, weights)

    def cancel(self, request_id: str) -> None:
        """Frees the request's pages, unless it has already ended."""
        self._updates.cancel(request_id)
        self._release(request_id)
        self._displaced.pop(request_id, None)
        if generation := self._active.get(request_id):
            self._active.end(generation)
            if self._images:
                self._images.settle()
            self._stepper.note_if_idle()

    def step(self) -> list[Output]:
        outputs, self._displaced = list(self._displaced.values()), {}
        for request_id, error in self._deadlines.take_passed(time.monotonic()):
            if late := self._active.get(request_id):
                outputs.append(self._active.fail(late, error))
                self._release(request_id)
        if self.lora_slots:
            outputs += self._advance_loras()
        outputs += self._updates.advance() + self._wake_paused() + self._encode_images()
        if (results := self._stepper.step()) is not None:
            self._grammars.renew_patience(self._stepper.seconds)
            outputs += results
        elif self.busy and not outputs:
            time.sleep(0.001)  # all are waiting for their grammars, images or adapters
        self._stepper.note_if_idle()
        for generation in self._stepper.begun:
            if any(branch.constraint for branch in generation.branches):
                self._to_wake[generation] = None
        for output in outputs:
            output.weights_version = self._updates.version
            if output.is_last:
                self._release(output.request_id)
        return outputs

    def stats(self) -> Stats:
        scheduler, pool, device = self._scheduler, self._scheduler.pool, self._monitor.device
        running = len({branch.request_id for branch in scheduler.running})
        return structs.replace(
            self._active.totals,
            prompt_tokens_total=scheduler.prompt_tokens,
            cached_tokens_total=scheduler.cached_tokens,
            preemptions_total=scheduler.preemptions,
            late_shapes_total=self.runner.shape_stats.late_shapes + self._speculator.late_shapes,
            images_encoded_total=self._images.encoded if self._images else 0,
            guide_bytes=self._grammars.memory.held_bytes(),
            kernels_replaced=len(device.replaced) + device.replaced_by_other_ranks,
            requests_running=running,
            requests_waiting=len(self._active) - running,
            kv_pages_used=pool.page_count - pool.available,
            kv_pages=pool.page_count,
            kv_blocks=self.runner.cache_tokens // KV_BLOCK_TOKENS,
        )

    def lora_usage(self) -> LoraUsage:
        if not self.lora_slots:
            return LoraUsage()
        running = {branch.request_id for branch in self._scheduler.running}
        names = {
            key: each.request.lora.name for key, each in self._active.items() if each.request.lora
        }
        return LoraUsage(
            frozenset(name for key, name in names.items() if key in running),
            frozenset(name for key, name in names.items() if key not in running),
            len(self.lora_slots),
        )

    def _release(self, request_id: str) -> None:
        """Drops the deadline, the guide and the LoRA slot of a request that has ended."""
        self._grammars.memory.release(request_id)
        self._deadlines.discard(request_id)
        self.lora_slots.release(request_id)

    def _advance_loras(self) -> list[Output]:
        ready, failed = self.lora_slots.advance()
        self._to_wake |= dict.fromkeys(ready)  # to be woken, once any grammar is ready too
        return [self._active.fail(generation, error) for generation, error in failed.items()]

    def _least_urgent(self, newcomer: Request) -> Generation:
        """The request that a newcomer displaces from a full queue. It has not begun to run."""
        last = self._scheduler.waiting.last_new()
        if last is None or last.priority <= newcomer.options.priority:
            raise Overloaded(f"the queue is full: {self._capacity} requests are running or waiting")
        return self._active[last.request_id]

    def _encode_images(self) -> list[Output]:
        if not self._images:
            return []
        failures = self._images.advance(self._updates.version, self._stepper.seconds)
        return [self._active.fail(self._active[key], error) for key, error in failures.items()]

    def _wake_paused(self) -> list[Output]:
        failures = []
        for generation in list(self._to_wake):
            try:
                generation.wake()
            except NereidError as error:
                failures.append(self._active.fail(generation, error))
            # Once compiled, a grammar has nothing to do until its request leaves the queue.
            if all(branch.is_new and not branch.paused for branch in generation.branches):
                del self._to_wake[generation]
        return failures
