"""One request's reply: it chooses each token and decides when the reply ends."""

import math

from nereid.engine.outputs import FinishReason, Output
from nereid.engine.rules import Request
from nereid.engine.sampling import Row, Sampler, log_probability
from nereid.engine.scheduler import Sequence
from nereid.errors import NereidError
from nereid.text.stops import StopFinder
from nereid.text.tokenizer import Tokenizer


class Generation:
    def __init__(self, request_id: str, request: Request, tokenizer: Tokenizer | None) -> None:
        self.request_id = request_id
        self.sequence = Sequence(list(request.prompt))
        self._request = request
        self._tokenizer = tokenizer
        self._sampler = Sampler(request.options, request.prompt)
        self._stops = StopFinder(request.stop_words) if request.stop_words else None

    def advance(self, logits: Row) -> Output:
        request, tokens = self._request, self.sequence.tokens
        made = len(tokens) - len(request.prompt)
        banned = list(request.eos_ids) if made < request.min_tokens else []
        token = self._sampler.choose(logits, len(tokens), banned)
        if not math.isfinite(logits[token]):
            return Output.failure(self.request_id, NereidError("the model's logits are not finite"))
        tokens.append(token)
        self._sampler.keep(token)
        finish_reason, held = self._ending(token, made + 1)
        return Output(
            self.request_id,
            ids=[token],
            log_probs=[log_probability(logits, token)] if request.options.return_log_probs else [],
            held=held,
            cached_tokens=self.sequence.cached_tokens or 0,
            finish_reason=finish_reason,
        )

    def _ending(self, token: int, made: int) -> tuple[FinishReason, int]:
        """Whether the reply ends with this token, and how many of its last bytes are not shown."""
        if token in self._request.eos_ids:
            return "eos", len(self._bytes(token))
        if self._stops and self._stops.add(self._bytes(token), made >= self._request.min_tokens):
            return "stop", self._stops.held
        if made == self._request.max_tokens:
            return "length", 0
        return "", self._stops.held if self._stops else 0

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""
