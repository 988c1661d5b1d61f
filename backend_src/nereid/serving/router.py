"""The router of several replicas: `python -m nereid.serving.router LISTENER_FD OWNER_PID`.

It attaches to each replica's engine as a model attaches to it, so the link restarts a dead or
stalled one.
"""

import logging
import os
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial

from msgspec import structs

from nereid.engine.lora.adapter import LoraAdapter, LoraUsage
from nereid.engine.lora.catalog import LoraCatalog
from nereid.engine.outputs import Output, Stats
from nereid.errors import Overloaded, StartupError, Unavailable
from nereid.logs import as_request_error
from nereid.serving import protocol
from nereid.serving.engine_server import Worker, run_engine_server
from nereid.serving.link import EngineLink
from nereid.serving.lora_record import LoraRecord
from nereid.serving.protocol import EngineMessage
from nereid.serving.rollout import WeightsRollout
from nereid.serving.routing import ReplicaLoad, RoutingPolicy
from nereid.serving.weights_record import RECORD_VARIABLE, WeightsRecord
from nereid.settings import Settings

log = logging.getLogger("nereid.serving.router")  # __name__ is __main__


class Replica:
    """The router's link to one engine, and what it knows of that engine's state."""

    def __init__(
        self,
        settings: Settings,
        index: int,
        post: Callable[["Replica", EngineMessage | None], None],
    ) -> None:
        self.index = index
        self.version: int | None = settings.weights_version  # None while it is down
        self.load = ReplicaLoad()
        self.gauges: dict[str, int] = {}
        self.loras: dict[str, LoraAdapter] | None = None  # those that it has been told of
        self.lora_usage = LoraUsage()
        # Each replica starts on its own thread, so that all load at once. The thread stays, because
        # an engine dies with the thread that started it.
        self._starter = ThreadPoolExecutor(1)
        self.link = self._starter.submit(
            EngineLink, settings, os.getpid(), partial(post, self), subscribe=True, replica=index
        )

    def send(self, message: EngineMessage) -> None:
        """Drops the message if the replica has died, which its link is about to report."""
        with suppress(Unavailable):
            self.link.result().send(message)

    def share_loras(self, adapters: dict[str, LoraAdapter]) -> None:
        """Sends the router's adapters, if they have changed. Call it before each request."""
        if adapters is not self.loras:
            self.loras = adapters
            self.send(protocol.Loras(list(adapters.values())))


class ReplicaRouter(Worker):
    wakeup: int

    def __init__(self, settings: Settings, record: WeightsRecord) -> None:
        os.environ[RECORD_VARIABLE] = str(record.path)
        self._record, self.weights_version = record, settings.weights_version
        self._rollout: WeightsRollout | None = None
        self.wakeup = os.eventfd(0, os.EFD_NONBLOCK)
        self._routing = RoutingPolicy()
        self.loras = LoraCatalog(settings)
        self._lora_record = LoraRecord(record, self.loras)
        self._lora_changes: dict[str, protocol.ChangeLora] = {}  # that a replica is checking
        self._totals: Counter[str] = Counter()
        self._inbox: deque[tuple[Replica, EngineMessage | None]] = deque()
        self._replicas = [Replica(settings, n, self._post) for n in range(settings.replicas)]
        indices = {replica.link: replica.index for replica in self._replicas}
        for link in as_completed(indices):
            try:
                self.tokenizer = link.result().tokenizer_data
                self.batch_size = link.result().batch_size
            except StartupError as error:
                raise StartupError(f"replica {indices[link]}: {error}") from None

    @property
    def is_serving(self) -> bool:
        return any(map(self._is_up, self._replicas))

    def submit(self, request: protocol.Request) -> None:
        priority = 0
        if isinstance(request, protocol.Submit | protocol.Embed):
            priority = request.options.priority
        loads = {x.index: x.load.for_priority(priority) for x in self._replicas if self._is_up(x)}
        if not loads:
            raise Unavailable("every replica is restarting")
        if isinstance(request, protocol.Update):
            if self._rollout:
                raise Overloaded("another update of the weights is under way")
            self._rollout, chosen = WeightsRollout(request, loads), list(loads)
        elif isinstance(request, protocol.ChangeLora):
            self._lora_changes[request.request_id] = request
            chosen = [min(loads, key=loads.__getitem__)]
        else:
            conversation = request.conversation if isinstance(request, protocol.Submit) else ""
            # The router tells prefixes apart as a replica's cache does.
            salt = f"{request.options.lora_name},{request.options.cache_salt}"
            if isinstance(request, protocol.Submit) and request.images:
                salt += request.images[0].digest.hex()  # images of one size have the same tokens
            chosen = [self._routing.choose(loads, request.prompt, conversation, salt)]
        for index in chosen:
            self._replicas[index].share_loras(self.loras.adapters)
            self._replicas[index].send(request)
            self._replicas[index].load.add(request.request_id, priority)

    def cancel(self, request_id: str) -> None:
        self._lora_changes.pop(request_id, None)
        if self._rollout and self._rollout.request.request_id == request_id:
            if self._rollout.is_committed:
                return
            self._rollout = None
        for replica in self._replicas:
            if request_id in replica.load.priorities:
                replica.load.remove(request_id)
                replica.send(protocol.Cancel(request_id))

    def step(self) -> list[Output]:
        # Cleared before the inbox is read, so that a later message wakes the server again.
        with suppress(BlockingIOError):
            os.eventfd_read(self.wakeup)
        outputs = []
        for _ in range(len(self._inbox)):
            replica, message = self._inbox.popleft()
            outputs += self._advance_rollout(replica, self._handle(replica, message))
        for replica in self._replicas:
            if not self._rollout and replica.version not in (None, self.weights_version):
                log.error("replica %d missed an update", replica.index)
                replica.link.result().kill_engine()
                outputs += self._mark_down(replica)
        return list(map(self._finish_lora_change, outputs)) if self._lora_changes else outputs

    def poll_timeout(self) -> None:
        return None

    def stats(self) -> Stats:
        return Stats(**sum((Counter(each.gauges) for each in self._replicas), self._totals))

    def lora_usage(self) -> LoraUsage:
        running, waiting, slots = zip(
            *(structs.astuple(x.lora_usage) for x in self._replicas), strict=True
        )
        return LoraUsage(frozenset().union(*running), frozenset().union(*waiting), max(slots))

    def _finish_lora_change(self, output: Output) -> Output:
        """Makes a change that a replica has found no fault with. Other outputs pass through."""
        if (change := self._lora_changes.pop(output.request_id, None)) and not output.error:
            try:
                self._lora_record.apply(change)
            except Exception as error:
                return Output.failure(output.request_id, as_request_error(error))
        return output

    def _post(self, replica: Replica, message: EngineMessage | None) -> None:
        """Queues a replica's message and wakes the main loop. It runs on the link's thread."""
        self._inbox.append((replica, message))
        os.eventfd_write(self.wakeup, 1)

    def _handle(self, replica: Replica, message: EngineMessage | None) -> list[Output]:
        outputs = []
        match message:
            case None:
                log.error("replica %d died; restarting it", replica.index)
                self._totals["replica_restarts_total"] += 1
                return self._mark_down(replica)
            case protocol.StepOutputs():
                outputs = [x for x in message.outputs if x.request_id in replica.load.priorities]
                for request_id in {output.request_id for output in outputs if output.is_last}:
                    replica.load.remove(request_id)
            case protocol.StatsReport():
                # A new engine reports as soon as it is subscribed to.
                replica.version, replica.lora_usage = message.weights_version, message.lora_usage
                for name, value in structs.asdict(message.stats).items():
                    if name.endswith("_total"):
                        self._totals[name] += value
                    else:
                        replica.gauges[name] = value
        return outputs

    def _is_up(self, replica: Replica) -> bool:
        if self._rollout:
            return replica.index in self._rollout.members and replica.version is not None
        return replica.version == self.weights_version

    def _advance_rollout(self, replica: Replica, outputs: list[Output]) -> list[Output]:
        """Acts on a replica's outputs about the update under way, and returns its other outputs."""
        if not (rollout := self._rollout):
            return outputs
        request_id = rollout.request.request_id
        for output in (each for each in outputs if each.request_id == request_id):
            rollout.on_output(replica.index, output)
            if output.details:
                self._routing.forget(replica.index)
                # Recorded when the first replica is done, since its replies follow at once.
                if self.weights_version != output.weights_version:
                    self.weights_version = output.weights_version
                    self._record.save(rollout.request.checkpoint, self.weights_version)
        if rollout.may_commit:
            rollout.is_committed = True
            for index in rollout.members:
                self._replicas[index].send(protocol.Commit())
        outputs = [each for each in outputs if each.request_id != request_id]
        if result := rollout.result:
            self._rollout = None
            self.cancel(request_id)
            outputs.append(result)
        return outputs

    def _mark_down(self, replica: Replica) -> list[Output]:
        lost, replica.load = replica.load.priorities, ReplicaLoad()
        replica.version, replica.gauges = None, {}
        replica.loras, replica.lora_usage = None, LoraUsage()
        self._routing.forget(replica.index)
        error = Unavailable(f"the engine of replica {replica.index} died, and is restarting")
        return [Output.failure(request_id, error) for request_id in lost]


if __name__ == "__main__":
    run_engine_server(ReplicaRouter)
