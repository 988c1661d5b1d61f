"""A Triton request that has one response, made from one or more of the engine's requests.

Its model is not decoupled, and still returns from `execute` before it answers. So any number of
requests can be in the engine at once.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nereid.backend.pump import Pump
from nereid.backend.responses import FINAL, error_response, response
from nereid.backend.trail import Trail
from nereid.engine.outputs import Output
from nereid.errors import Cancelled, NereidError
from nereid.serving import protocol

Values = Callable[[list[Output]], dict[str, Any]]


class Answer:
    def __init__(self, request: Any, pump: Pump, reword: Callable[[str], str] = str) -> None:
        self._sender, self._pump, self._reword = request.get_response_sender(), pump, reword
        self._trail = Trail.of(request, protocol.new_id())
        self._parts: list[Part] = []
        self._outputs: dict[str, Output] = {}

    def ask(self, requests: Sequence[protocol.Request], values: Values) -> None:
        self._values = values
        self._parts = [Part(self, request.request_id, replace(self._trail)) for request in requests]
        self._pump.post(partial(self._send_all, requests))

    def refuse(self, error: NereidError) -> None:
        """In place of `ask`."""
        self._parts = [part := Part(self, protocol.new_id(), self._trail)]
        self._pump.post(partial(self._pump.open, part))
        self._pump.post(partial(self._pump.fail, part, error))

    def hear(self, output: Output) -> None:
        if self._sender is None:
            return
        self._outputs[output.request_id] = output
        if output.error:
            index = [part.id for part in self._parts].index(output.request_id)
            names_text = self._parts[1:] and output.error_code == "invalid_request"
            message = f"text {index}: " * bool(names_text) + output.error
            self._send(error_response(output.error_code, self._reword(message)))
        elif len(self._outputs) == len(self._parts):
            self._send(response(self._values([self._outputs[part.id] for part in self._parts])))

    def is_cancelled(self) -> bool:
        now = time.monotonic()
        for part in self._parts:
            part.last_heard = now
        return bool(self._sender.is_cancelled())

    def _send_all(self, requests: Sequence[protocol.Request]) -> None:
        for part, request in zip(self._parts, requests, strict=True):
            if self._sender is not None:
                self._pump.open(part)
                self._pump.send(part, request)

    def _send(self, answer: Any) -> None:
        # Triton holds the request's memory until the sender is gone.
        sender, self._sender, parts, self._parts = self._sender, None, self._parts, []
        sender.send(answer, FINAL)
        for part in filter(self._pump.is_open, parts):
            self._pump.fail(part, Cancelled("another part of the request failed"))


class Part:
    """One of an answer's requests, as the pump sees it."""

    def __init__(self, answer: Answer, request_id: str, trail: Trail) -> None:
        self.id, self.last_heard, self._answer = request_id, time.monotonic(), answer
        self.trail = trail

    def add(self, output: Output) -> bool:
        if output.is_last:
            self._answer.hear(output)
        return False

    def flush(self) -> None:
        """Nothing is ever held back."""

    def fail(self, failure: Output) -> None:
        self._answer.hear(failure)

    def probe(self) -> bool:
        return self._answer.is_cancelled()
