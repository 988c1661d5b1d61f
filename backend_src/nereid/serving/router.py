"""The front of several replicas: `python -m nereid.serving.router LISTENER_FD OWNER_PID`.

It attaches to each replica's engine as a model attaches to it, so the link restarts a dead one.
"""

import logging
import os
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial

from msgspec import structs

from nereid.engine.outputs import Output, Stats
from nereid.errors import StartupError, Unavailable
from nereid.serving import protocol
from nereid.serving.front import REPORT_SECONDS, Worker, run_front
from nereid.serving.link import EngineLink
from nereid.serving.protocol import Message
from nereid.serving.routing import Routing
from nereid.settings import Settings

log = logging.getLogger("nereid.serving.router")  # __name__ is __main__


class Replica:
    def __init__(
        self, settings: Settings, index: int, post: Callable[["Replica", Message | None], None]
    ) -> None:
        self.index, self.is_up = index, True
        self.requests: set[str] = set()
        self.gauges: dict[str, int] = {}
        self.awaited_since: float | None = None  # it owes a message, and has been silent since then
        # An engine reads only between steps, so a send can block. That must hold up no other.
        self._sender = ThreadPoolExecutor(1)
        self.link = self._sender.submit(
            EngineLink, settings, os.getpid(), partial(post, self), subscribe=True, replica=index
        )

    def send(self, message: Message) -> None:
        """If the engine has died, the link is about to say so."""
        self.awaited_since = self.awaited_since or time.monotonic()
        self._sender.submit(self.link.result().send, message)


class Router(Worker):
    wakeup: int

    def __init__(self, settings: Settings) -> None:
        self.wakeup = os.eventfd(0, os.EFD_NONBLOCK)
        self._stall_seconds = settings.stall_seconds
        self._routing = Routing()
        self._totals: Counter[str] = Counter()
        self._inbox: deque[tuple[Replica, Message | None]] = deque()
        self._replicas = [Replica(settings, n, self._post) for n in range(settings.replicas)]
        indices = {replica.link: replica.index for replica in self._replicas}
        for link in as_completed(indices):
            try:
                self.tokenizer = link.result().tokenizer_data
            except StartupError as error:
                raise StartupError(f"replica {indices[link]}: {error}") from None

    def submit(self, request: protocol.Submit) -> None:
        loads = {each.index: len(each.requests) for each in self._replicas if each.is_up}
        if not loads:
            raise Unavailable("every replica is restarting")
        replica = self._replicas[self._routing.choose(loads, request.prompt, request.conversation)]
        replica.requests.add(request.request_id)
        replica.send(request)

    def cancel(self, request_id: str) -> None:
        for replica in self._replicas:
            if request_id in replica.requests:
                replica.requests.remove(request_id)
                replica.send(protocol.Cancel(request_id))

    def step(self) -> list[Output]:
        # Before the inbox is read, so that a message which comes later wakes the front again.
        with suppress(BlockingIOError):
            os.eventfd_read(self.wakeup)
        outputs = []
        for _ in range(len(self._inbox)):
            outputs += self._hear(*self._inbox.popleft())
        for replica in self._replicas:
            since = replica.awaited_since
            if since and (silence := time.monotonic() - since) > self._stall_seconds:
                log.error("replica %d has been silent for %.0f s", replica.index, silence)
                replica.link.result().kill_engine()
                outputs += self._lose(replica)
        return outputs

    def patience(self) -> float | None:
        # Each step also tells the models that the router itself has not stalled.
        is_waiting = any(replica.awaited_since for replica in self._replicas)
        return min(REPORT_SECONDS, self._stall_seconds / 4) if is_waiting else None

    def stats(self) -> Stats:
        return Stats(**sum((Counter(each.gauges) for each in self._replicas), self._totals))

    def _post(self, replica: Replica, message: Message | None) -> None:
        """Runs on the link's thread, which thus never keeps an engine waiting to send."""
        self._inbox.append((replica, message))
        os.eventfd_write(self.wakeup, 1)

    def _hear(self, replica: Replica, message: Message | None) -> list[Output]:
        outputs = []
        match message:
            case None:
                log.error("replica %d died; restarting it", replica.index)
                return self._lose(replica)
            case protocol.Progress():
                outputs = [each for each in message.outputs if each.request_id in replica.requests]
                replica.requests -= {output.request_id for output in outputs if output.is_last}
            case protocol.Report():
                replica.is_up = True  # a new engine reports as soon as it is subscribed to
                for name, value in structs.asdict(message.stats).items():
                    if name.endswith("_total"):
                        self._totals[name] += value
                    else:
                        replica.gauges[name] = value
        replica.awaited_since = time.monotonic() if replica.requests else None
        return outputs

    def _lose(self, replica: Replica) -> list[Output]:
        lost, replica.requests = replica.requests, set()
        replica.is_up, replica.gauges, replica.awaited_since = False, {}, None
        self._routing.forget(replica.index)
        error = Unavailable(f"the engine of replica {replica.index} died, and is restarting")
        return [Output.failure(request_id, error) for request_id in lost]


if __name__ == "__main__":
    run_front(Router)
