"""One Triton request being answered: it gathers the engine's outputs and sends responses."""

import time
import uuid
from collections.abc import Callable
from typing import Any

from nereid.backend import tensors
from nereid.backend.responses import FINAL, Chunk, Piece, chunk_response, error_response, response
from nereid.backend.tensors import Delivery
from nereid.engine.outputs import Output
from nereid.options import Options
from nereid.text.excerpts import Excerpter
from nereid.text.tokenizer import Tokenizer


class Reply:
    def __init__(self, request: Any, tokenizer: Tokenizer) -> None:
        # Triton's request ids may be empty or repeated.
        self.id = uuid.uuid4().hex
        self.options, self.delivery = Options(), Delivery()
        self.prompt: list[int] = []
        self.on_end: Callable[[str | None], None] | None = None  # gets the text; None if it failed
        self.in_ensemble = list(request.requested_output_names()) == [tensors.CHUNK.name]
        self.last_sent = time.monotonic()
        self.has_begun = False
        self._sender = request.get_response_sender()
        self._tokenizer = tokenizer
        self._excerpter = Excerpter(tokenizer)
        self._unsent = Output(self.id)
        self._ids: list[int] = []
        self._total_log_prob = 0.0

    def add(self, output: Output) -> None:
        self._unsent.absorb(output)

    def flush(self) -> None:
        output, self._unsent = self._unsent, Output(self.id)
        self._total_log_prob += sum(output.log_probs)
        self._ids += output.ids
        echoes = not (self.has_begun or self.delivery.exclude_input_in_output)
        piece = Piece(
            excerpt=self._excerpter.next(output.ids, output.held, output.is_last),
            delivery=self.delivery,
            echoed_ids=self.prompt if echoes else [],
            finish_reason=output.finish_reason,
            log_probs=output.log_probs if self.options.return_log_probs else None,
            total_log_prob=self._total_log_prob,
            input_tokens=len(self.prompt),
            cached_tokens=output.cached_tokens,
        )
        self.has_begun = True
        if self.in_ensemble:
            self._send(chunk_response(Chunk(self.id, piece)), output.is_last)
        else:
            self._send(response(piece.token_outputs()), output.is_last)
        if output.is_last and self.on_end:
            whole = Excerpter(self._tokenizer).next(self._ids, output.held, final=True)
            self.on_end(whole.text(self._tokenizer))

    def fail(self, failure: Output) -> None:
        self._send(error_response(failure.error_code, failure.error), final=True)
        if self.on_end:
            self.on_end(None)

    def probe(self) -> bool:
        """Whether the client is known to have left. In an ensemble, this asks postprocessing."""
        if not self.in_ensemble:
            return bool(self._sender.is_cancelled())
        self._send(chunk_response(Chunk(self.id, None)), final=False)
        return False

    def _send(self, answer: Any, final: bool) -> None:
        # The flag goes on a real response: gRPC drops one that is only a flag.
        self._sender.send(answer, FINAL if final else 0)
        self.last_sent = time.monotonic()
        if final:
            del self._sender  # Triton holds the request's memory until this is gone
