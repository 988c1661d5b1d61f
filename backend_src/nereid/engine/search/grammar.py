"""Holds a reply to a JSON schema, a regex or a grammar, with llguidance.

All of its work is done on other threads. A step waits only a little for masks, and a sequence whose
mask is late sits out.
"""

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import llguidance
import msgspec
import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from nereid.errors import InvalidRequest
from nereid.options import Options
from nereid.text.schemas import enforceable
from nereid.text.tokenizer import TokenizerData

# What a step may spend waiting for all its masks. Most take a fraction of a millisecond.
PATIENCE_SECONDS, PATIENCE_SHARE = 0.002, 0.2
LIMIT_SECONDS = 2
# GBNF is converted in Python, in time that grows with the square of this, and cannot be stopped.
MAX_GBNF_RULES = 256
# llguidance recurses once for each rule in a chain of them, and overflows an ordinary stack.
STACK_BYTES = 256 << 20
# Free whitespace lets a model write it for ever.
JSON_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


@dataclass(frozen=True)
class Mask:
    forbidden: NDArray[np.bool_]
    may_end: bool
    must_end: bool


class Grammars:
    def __init__(
        self, tokenizer: TokenizerData | None, vocab_size: int, eos_ids: list[int]
    ) -> None:
        self.eos_ids = eos_ids
        self.patience = PATIENCE_SECONDS
        # Apart, so that a flood of new grammars does not delay the masks of running ones.
        self.compiling, self.masking = ThreadPoolExecutor(2), ThreadPoolExecutor(8)
        self._obstacle = "" if tokenizer and eos_ids else "it has no tokenizer or no EOS token"
        if tokenizer and eos_ids:
            try:
                # Not on first use: it holds the GIL, and would pause every stream.
                self._tokenizer = llguidance.LLTokenizer(tokenizer.definition, vocab_size, eos_ids)
            except ValueError as cause:
                self._obstacle = str(cause)

    def start(self, options: Options) -> "Constraint | None":
        kind, guide = options.guided_decoding_guide_type, options.guided_decoding_guide
        if not kind:
            return None
        if self._obstacle:
            raise InvalidRequest(f"guided_decoding_guide: not for this model: {self._obstacle}")
        return Constraint(self, self.compiling, lambda: self._compile(kind, guide))

    def renew_patience(self, step_seconds: float) -> None:
        self.patience = PATIENCE_SECONDS + PATIENCE_SHARE * step_seconds

    def _compile(self, kind: str, guide: str) -> LLMatcher:
        if kind == "ebnf_grammar" and (rules := guide.count("::=")) > MAX_GBNF_RULES:
            raise _refusal(f"{rules} GBNF rules are over the limit of {MAX_GBNF_RULES}; use Lark")
        if kind == "regex" and (len(guide) - len(guide.rstrip("\\"))) % 2:
            raise _refusal("it ends in a lone backslash")  # which llguidance would drop
        try:
            if kind in ("json", "json_schema"):
                text = msgspec.json.encode(enforceable(guide or '{"type": "object"}')).decode()
                grammar = LLMatcher.grammar_from_json_schema(text, defaults=JSON_LAYOUT)
            else:
                grammar = llguidance.grammar_from("regex" if kind == "regex" else "ebnf", guide)
        except (ValueError, msgspec.DecodeError, RecursionError) as cause:
            raise _refusal(str(cause)) from None
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)


class Constraint:
    """What the grammar allows at one place in a reply."""

    def __init__(
        self, grammars: Grammars, pool: ThreadPoolExecutor, reach: Callable[[], LLMatcher]
    ) -> None:
        self.eos_ids = grammars.eos_ids
        self._grammars = grammars
        self._started: float | None = None
        self._is_worth_waiting = pool is grammars.masking
        usual = threading.stack_size(STACK_BYTES)  # a pool starts its threads as work comes
        try:
            self._mask: Future[Mask] = pool.submit(self._work, reach)
        finally:
            threading.stack_size(usual)

    def is_ready(self) -> bool:
        """Raises if the grammar has failed."""
        if self._is_worth_waiting and not self._mask.done():
            started, self._is_worth_waiting = time.monotonic(), False
            wait([self._mask], max(0, self._grammars.patience))
            self._grammars.patience -= time.monotonic() - started
        if self._mask.done():
            return bool(self.mask)
        if self._started and time.monotonic() - self._started > LIMIT_SECONDS:
            raise _refusal(f"it is too complex: one token took over {LIMIT_SECONDS} s")
        return False

    @property
    def mask(self) -> Mask:
        return self._mask.result()

    def after(self, token: int, is_forked: bool) -> "Constraint":
        """Uses this one up, unless it is forked."""
        earlier = self._matcher

        def reach() -> LLMatcher:
            matcher = earlier.deep_copy() if is_forked else earlier
            matcher.consume_token(token)
            return matcher

        return Constraint(self._grammars, self._grammars.masking, reach)

    def abandon(self) -> None:
        self._mask.cancel()

    def _work(self, reach: Callable[[], LLMatcher]) -> Mask:
        self._started = time.monotonic()
        self._matcher = matcher = reach()
        forbidden = np.frombuffer(matcher.compute_logit_bias(), np.uint8) == 0
        if matcher.is_error():
            raise _refusal(matcher.get_error().replace("NoExtensionBias", "no text can match it"))
        forbidden[self.eos_ids] = True  # the request has its own say in which tokens end it
        return Mask(forbidden, matcher.is_accepting(), must_end=bool(forbidden.all()))


def _refusal(reason: str) -> InvalidRequest:
    # Where a schema lies in a grammar says nothing, and the gateway wrote that grammar.
    if found := re.search(r"failed to compile JSON schema: (.*)", reason):
        reason = found[1]
    reason = " ".join(reason.replace("<non-verbose/>", "").split())
    return InvalidRequest(f"guided_decoding_guide: {reason:.300}")
