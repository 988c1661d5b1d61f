"""Holds a reply to a JSON schema, a regex or a grammar, with llguidance.

All of its work is done on other threads. A step waits only a little for masks, and a sequence whose
mask is late sits out.
"""

import copy
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import lru_cache, partial

import llguidance
import numpy as np
from llguidance import LLMatcher

from nereid.engine.search.guide_memory import GuideMemory
from nereid.engine.search.guide_trials import MAX_MEMORY_BYTES, STACK_BYTES, GuideTrials
from nereid.engine.search.guides import allowed_tokens, compile_guide, refusal
from nereid.engine.search.token_masks import TokenMask, excluding, first_tokens
from nereid.errors import InvalidRequest, NereidError
from nereid.logs import as_request_error
from nereid.options import Options
from nereid.text.tokenizer import Tokenizer

# What a step may spend waiting for all its masks. Most take a fraction of a millisecond.
PATIENCE_SECONDS, PATIENCE_SHARE = 0.002, 0.2
LIMIT_SECONDS = 2
# Nearly every guide compiles within this CPU time. The others queue apart, for the whole limit.
QUICK_SECONDS = 0.1
REMEMBERED_GUIDES = 128


@dataclass(frozen=True)
class GrammarMask:
    allowed: TokenMask
    may_end: bool
    must_end: bool


Outcome = GrammarMask | NereidError | None  # None asks for a second try


class Grammars:
    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: list[int], batch_size: int
    ) -> None:
        self.eos_ids = eos_ids
        # The request decides which tokens may end its reply, so no mask allows an EOS token.
        self.maskable = excluding(first_tokens(vocab_size), eos_ids)
        self.patience = PATIENCE_SECONDS
        # The pools are separate, so that a flood of new grammars does not delay running ones.
        self.compiling, self.masking = ThreadPoolExecutor(2), ThreadPoolExecutor(8)
        self.compiling_slowly = ThreadPoolExecutor(1)
        self.memory = GuideMemory(batch_size)
        self._obstacle = "" if tokenizer and eos_ids else "it has no tokenizer or no EOS token"
        if tokenizer and eos_ids:
            # Either may be the larger: a text model's tokenizer can have an image's token too.
            definition, size = tokenizer.data.definition, max(vocab_size, tokenizer.size())
            trials = GuideTrials(definition, size, eos_ids)
            self._trial = lru_cache(REMEMBERED_GUIDES)(trials.run)
            try:
                # Building this holds the GIL, so doing it on first use would pause every stream.
                self._tokenizer = llguidance.LLTokenizer(definition, size, eos_ids)
            except ValueError as cause:
                self._obstacle = str(cause)

    def start(self, request_id: str, options: Options, around: str = "") -> "Constraint | None":
        """`around` is a Lark grammar of the whole reply, in which the guide is GUIDE_RULE."""
        kind, guide = options.guided_decoding_guide_type, options.guided_decoding_guide
        if not kind:
            return None
        if self._obstacle:
            raise InvalidRequest(f"guided_decoding_guide: not for this model: {self._obstacle}")
        reach = partial(compile_guide, self._tokenizer, kind, guide, around)
        self.memory.open(request_id)
        return Constraint(self, reach, partial(self._screen, request_id, kind, guide))

    def renew_patience(self, step_seconds: float) -> None:
        self.patience = PATIENCE_SECONDS + PATIENCE_SHARE * step_seconds

    def _screen(self, request_id: str, kind: str, guide: str, is_second_try: bool) -> bool:
        """Whether the guide may be compiled in this process. False asks for the second try."""
        verdict = self._trial(kind, guide, LIMIT_SECONDS if is_second_try else QUICK_SECONDS)
        if verdict is None and is_second_try:
            raise refusal(
                f"it is too complex: compiling it takes over {LIMIT_SECONDS} s or "
                f"{MAX_MEMORY_BYTES >> 20} MiB"
            )
        if verdict is None:
            return False
        if verdict.fault:
            raise InvalidRequest(verdict.fault)
        self.memory.reserve(request_id, verdict.size)
        return True


class Constraint:
    """What the grammar allows at one place in a reply."""

    def __init__(
        self,
        grammars: Grammars,
        reach: Callable[[], LLMatcher],
        screen: Callable[[bool], bool] | None = None,
    ) -> None:
        """Starts making the mask on another thread. `reach` gives the matcher for this place.

        At a reply's start that compiles the guide, so `screen` first tries it in another process.
        """
        self.eos_ids = grammars.eos_ids
        self._grammars, self._reach, self._screen = grammars, reach, screen
        self._started: float | None = None
        self._is_worth_waiting = screen is None
        self._submit(grammars.compiling if screen else grammars.masking)

    def is_ready(self) -> bool:
        """Whether the mask is made, after at most one short wait. Raises if the grammar failed."""
        if self._is_worth_waiting and not self._mask.done():
            started, self._is_worth_waiting = time.monotonic(), False
            wait([self._mask], max(0, self._grammars.patience))
            self._grammars.patience -= time.monotonic() - started
        if self._mask.done():
            if isinstance(outcome := self._mask.result(), NereidError):
                raise copy.copy(outcome)
            if outcome:
                return True
            self._submit(self._grammars.compiling_slowly, is_second_try=True)
        if self._started and time.monotonic() - self._started > LIMIT_SECONDS:
            raise refusal(f"it is too complex: one token took over {LIMIT_SECONDS} s")
        return False

    @property
    def mask(self) -> GrammarMask:
        mask = self._mask.result()
        assert isinstance(mask, GrammarMask)
        return mask

    def after(self, token: int, is_forked: bool) -> "Constraint":
        """The constraint after a token. It takes over this one's matcher, or a copy if forked."""
        earlier = self._matcher

        def reach() -> LLMatcher:
            matcher = earlier.deep_copy() if is_forked else earlier
            matcher.consume_token(token)
            return matcher

        return Constraint(self._grammars, reach)

    def abandon(self) -> None:
        self._mask.cancel()

    def _submit(self, pool: ThreadPoolExecutor, is_second_try: bool = False) -> None:
        usual = threading.stack_size(STACK_BYTES)  # a pool starts its threads as work comes
        try:
            self._mask: Future[Outcome] = pool.submit(self._run, is_second_try)
        finally:
            threading.stack_size(usual)

    def _run(self, is_second_try: bool) -> Outcome:
        try:
            if self._screen and not self._screen(is_second_try):
                return None
            return self._work(self._reach)
        except Exception as error:  # it must end this request, and not the engine
            # A copy has no traceback, which would keep the matcher alive until a collection.
            return copy.copy(as_request_error(error))

    def _work(self, reach: Callable[[], LLMatcher]) -> GrammarMask:
        self._started = time.monotonic()
        self._matcher = matcher = reach()
        maskable = self._grammars.maskable
        allowed = np.frombuffer(allowed_tokens(matcher), np.int32, len(maskable)) & maskable
        return GrammarMask(allowed, matcher.is_accepting(), must_end=not allowed.any())
