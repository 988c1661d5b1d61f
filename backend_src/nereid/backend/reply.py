"""One Triton request being answered: it gathers the engine's outputs and sends responses."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from nereid.backend import tensors
from nereid.backend.cancel_keys import key_parameters
from nereid.backend.feeds import FeedWriter
from nereid.backend.request_trace import RequestTrace
from nereid.backend.response_loop import CANCEL_CHECK_SECONDS
from nereid.backend.responses import (
    FINAL,
    Chunk,
    ResponsePayload,
    SequenceDelta,
    chunk_response,
    error_response,
    response,
)
from nereid.backend.tensors import DeliveryOptions
from nereid.engine.outputs import Output, gather
from nereid.errors import NereidError, Unavailable
from nereid.options import Options, check_reply_size
from nereid.serving import protocol
from nereid.text.excerpts import Excerpter
from nereid.text.tokenizer import Tokenizer

FEED_PART_COST = 0.25  # in CPU time, as a share of a response through Triton
CHUNKED_ERROR_CHARACTERS = 8192  # a chunk with a longer one might find no shared memory


@dataclass
class SentSequence:
    """What has been sent to the client so far of one sequence."""

    excerpter: Excerpter
    ids: list[int] = field(default_factory=list)
    held: int = 0
    log_prob: float = 0


class Reply:
    def __init__(self, request: Any, tokenizer: Tokenizer, max_log_probs: int) -> None:
        self.id, self.key = protocol.new_id(), key_parameters(request).key
        self.trace = RequestTrace.from_request(request, self.id)
        self.options, self.delivery = Options(), DeliveryOptions()
        self.prompt: list[int] = []
        self.on_end: Callable[[str | None], None] | None = None  # gets the text; None if it failed
        self.in_ensemble = list(request.requested_output_names()) == [tensors.CHUNK.name]
        self.last_cancel_check = time.monotonic()  # when a cancellation last had a chance to show
        self.needs_receipt = False
        self.feed: FeedWriter | None = None
        self.has_begun = False
        self._chunks_sent = self._log_probs_held = 0
        self._max_log_probs = max_log_probs
        self._sender = request.get_response_sender()
        self._tokenizer = tokenizer
        self._sequences: dict[int, SentSequence] = defaultdict(
            lambda: SentSequence(Excerpter(tokenizer))
        )
        self._unsent: dict[int, Output] = {}

    @property
    def flush_cost(self) -> float:
        return len(self._unsent) * (FEED_PART_COST if self.feed else 1)

    def request_for(self, prompt: list[int], conversation: str = "") -> protocol.Submit:
        self.prompt, options = prompt, self.options
        if options.return_prompt_log_probs:  # a whole reply repeats them for each sequence
            rows = 1 if self.delivery.stream else options.num_return_sequences
            self._count_log_probs(rows * len(prompt))
        return protocol.Submit(self.id, prompt, self.options, conversation)

    def add(self, output: Output) -> bool:
        if (output.log_probs or output.alternatives) and not self.delivery.stream:
            self._count_log_probs(len(output.ids))
        gather(self._unsent, output)
        if output.is_last or (self.delivery.stream and not self.has_begun):
            self.flush()
            return False
        return self.delivery.stream

    def flush(self) -> None:
        """Sends the buffered outputs: a response for each sequence if streaming, or else one."""
        outputs, self._unsent = list(self._unsent.values()), {}
        if self.delivery.stream:
            for output in sorted(outputs, key=lambda output: output.is_last):
                self._respond([output])
        else:
            self._respond(sorted(outputs, key=lambda output: output.index))
        if not self.has_begun:
            self.has_begun, self.delivery = True, self.delivery.after_first_response()
        if self.on_end and any(output.is_last for output in outputs):
            first = self._sequences[0]
            whole = Excerpter(self._tokenizer).next(first.ids, first.held, final=True)
            self._announce_end(whole.text(self._tokenizer))

    def fail(self, failure: Output) -> None:
        """Triton leaks a request whose error overtakes a chunk, so the error goes as one.

        The server's own faults go straight to the client, since `postprocessing` may share them.
        """
        error = failure.error_code, failure.error
        is_fault = failure.error_code in (NereidError.code, Unavailable.code)
        fits = len(failure.error) <= CHUNKED_ERROR_CHARACTERS
        try:
            if self._sender and self._chunks_sent and fits and not is_fault:
                self._send_chunk(None, checks_cancel=False, final=True, error=error)
            elif self._sender:
                self._send(error_response(*error), final=True)
        finally:
            self._announce_end(None)

    def poll_cancelled(self) -> bool:
        """Whether the client is known to have left. Whoever gets a heartbeat checks later."""
        self.last_cancel_check = time.monotonic()
        if self.feed:
            self.feed.send(None)
        elif self.in_ensemble:
            self._send_chunk(None, checks_cancel=True, final=False)
        return not self.in_ensemble and bool(self._sender.is_cancelled())

    def _respond(self, outputs: list[Output]) -> None:
        rows = [self._next_delta(output) for output in outputs]
        has_prompt = any(row.echoes or row.output.prompt_log_probs is not None for row in rows)
        prompt = self.prompt if has_prompt else []
        payload = ResponsePayload(
            rows, self.delivery, self.options.num_top_log_probs, len(self.prompt), prompt
        )
        if not self.has_begun:
            payload.starts_in_thought = self._tokenizer.thought_state(self.prompt) == "open"
        final = any(output.is_last for output in outputs)
        # A response that may be large goes by itself, so that it holds up no other stream.
        if self.feed and self.delivery.stream and not self._may_be_large():
            self.last_cancel_check = time.monotonic()
            self.feed.send(payload.outputs(self._tokenizer), final)
            if final:
                self._send(None, final)
            return
        if not self.in_ensemble:
            self._send(response(payload.token_outputs()), final)
            return
        # A cancellation check costs postprocessing a call into Triton, so a chunk asks for one only
        # when that saves a heartbeat.
        now = time.monotonic()
        if checks_cancel := now - self.last_cancel_check > CANCEL_CHECK_SECONDS / 2:
            self.last_cancel_check = now
        self._send_chunk(payload, checks_cancel, final)

    def _may_be_large(self) -> bool:
        options, echoes = self.options, not self.delivery.exclude_input_in_output
        return echoes or options.return_prompt_log_probs or (options.beam_width or 1) > 1

    def _send_chunk(
        self,
        payload: ResponsePayload | None,
        checks_cancel: bool,
        final: bool,
        error: tuple[str, str] | None = None,
    ) -> None:
        chunk = Chunk(self.id, self._chunks_sent, final, payload, checks_cancel, error=error)
        packed = msgspec.msgpack.encode(chunk)
        self._chunks_sent += 1
        self.needs_receipt = final and chunk.is_large_reply(len(packed))
        self._send(chunk_response(packed), final)

    def _count_log_probs(self, tokens: int) -> None:
        self._log_probs_held += tokens * (1 + self.options.num_top_log_probs)
        check_reply_size(self._log_probs_held, self._max_log_probs)

    def _announce_end(self, text: str | None) -> None:
        on_end, self.on_end = self.on_end, None
        if on_end:
            on_end(text)

    def _next_delta(self, output: Output) -> SequenceDelta:
        sent = self._sequences[output.index]
        echoes = not (sent.ids or self.delivery.exclude_input_in_output)
        sent.ids += output.ids
        sent.held, sent.log_prob = output.held, sent.log_prob + sum(output.log_probs)
        excerpt = sent.excerpter.next(output.ids, output.held, bool(output.finish_reason))
        return SequenceDelta(
            output, excerpt, sent.log_prob if self.options.return_log_probs else None, echoes
        )

    def _send(self, answer: Any, final: bool) -> None:
        if final and self.feed:
            self.feed.close()
            self.feed = None
        # The flag goes on a real response, if any is sent here: gRPC drops one that is only a flag.
        self._sender.send(answer, FINAL if final else 0)
        if final:
            self._sender = None  # Triton holds the request's memory until this is gone
