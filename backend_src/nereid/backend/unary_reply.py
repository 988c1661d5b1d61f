"""A Triton request that has one response, made from one or more of the engine's requests.

Its model is not decoupled, and still returns from `execute` before it answers. So any number of
requests can be in the engine at once.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from nereid.backend.cancel_keys import key_parameters
from nereid.backend.inputs import TokenizingJob
from nereid.backend.request_trace import RequestTrace
from nereid.backend.response_loop import ResponseLoop
from nereid.backend.responses import FINAL, error_response, response
from nereid.backend.tokenizing import INLINE_BYTES, TokenizingLanes
from nereid.engine.outputs import Output
from nereid.errors import Cancelled
from nereid.logs import as_request_error
from nereid.serving import protocol

T = TypeVar("T")
BuildOutputs = Callable[[list[Output]], dict[str, Any]]


class UnaryReply:
    """Gathers the outputs of a Triton request's engine requests, and sends the one response."""

    def __init__(
        self, request: Any, loop: ResponseLoop, redact: Callable[[str], str] = str
    ) -> None:
        self._sender, self._loop, self._redact = request.get_response_sender(), loop, redact
        self._trace = RequestTrace.from_request(request, protocol.new_id())
        self.key = key_parameters(request).key
        self._parts: list[SubRequest] = []
        self._outputs: dict[str, Output] = {}

    @property
    def age(self) -> float:
        return time.monotonic() - self._trace.arrival_time

    @property
    def has_ended(self) -> bool:
        return self._sender is None

    def tokenize(
        self,
        lanes: TokenizingLanes,
        job: TokenizingJob[T],
        deadline_ms: int | None,
        then: Callable[[T], None],
    ) -> None:
        """Calls `then` with the job's result: at once if it is small, or else from the loop."""
        if job.size <= INLINE_BYTES:
            with self._loop.link.heartbeat:
                then(job.run())
            return
        self._parts = [part := SubRequest(self, protocol.new_id(), self._trace)]

        def proceed(result: T) -> None:
            then(result)
            self._loop.forget(part)

        def enqueue() -> None:
            self._loop.open(part)
            self._loop.set_deadline(part, deadline_ms)
            lanes.enqueue(part, job, proceed)

        self._loop.post(enqueue)

    def answer(self, values: dict[str, Any]) -> None:
        """Sends the response of a request that needs no engine, and is counted elsewhere."""
        self._parts = []
        self._send(response(values))

    def submit(self, requests: Sequence[protocol.Request], values: BuildOutputs) -> None:
        """Sends the requests to the engine. `values` makes the response from their outputs."""
        self._values = values
        self._parts = [
            SubRequest(self, request.request_id, replace(self._trace)) for request in requests
        ]
        self._loop.post(partial(self._send_all, requests))

    def refuse(self, error: Exception) -> None:
        """Answers with the error, for a request that is never submitted."""
        self._parts = [part := SubRequest(self, protocol.new_id(), self._trace)]
        self._loop.post(partial(self._loop.open, part))
        self._loop.post(partial(self._loop.fail, part, as_request_error(error)))

    def on_output(self, output: Output) -> None:
        if self._sender is None:
            return
        self._outputs[output.request_id] = output
        if output.error:
            message, ids = output.error, [part.id for part in self._parts]
            if ids[1:] and output.error_code == "invalid_request":
                message = f"text {ids.index(output.request_id)}: {message}"
            self._send(error_response(output.error_code, self._redact(message)))
        elif len(self._outputs) == len(self._parts):
            self._send(response(self._values([self._outputs[part.id] for part in self._parts])))

    def is_cancelled(self) -> bool:
        now = time.monotonic()
        for part in self._parts:
            part.last_cancel_check = now
        return bool(self._sender.is_cancelled())

    def _send_all(self, requests: Sequence[protocol.Request]) -> None:
        for part, request in zip(self._parts, requests, strict=True):
            if self._sender is not None:
                self._loop.open(part)
                self._loop.send(part, request)

    def _send(self, reply: Any) -> None:
        # Triton holds the request's memory until the sender is gone.
        sender, self._sender, parts, self._parts = self._sender, None, self._parts, []
        try:
            sender.send(reply, FINAL)
        finally:
            for part in filter(self._loop.is_open, parts):
                self._loop.fail(part, Cancelled("another part of the request failed"))


class SubRequest:
    """One of a `UnaryReply`'s engine requests, which the response loop tracks on its own."""

    in_ensemble = has_begun = needs_receipt = False
    flush_cost = 0

    def __init__(self, reply: UnaryReply, request_id: str, trace: RequestTrace) -> None:
        self.id, self.last_cancel_check, self._reply = request_id, time.monotonic(), reply
        self.key, self.trace = reply.key, trace

    def add(self, output: Output) -> bool:
        if output.is_last:
            self._reply.on_output(output)
        return False

    def flush(self) -> None:
        """Nothing is ever held back."""

    def fail(self, failure: Output) -> None:
        self._reply.on_output(failure)

    def poll_cancelled(self) -> bool:
        return self._reply.is_cancelled()
