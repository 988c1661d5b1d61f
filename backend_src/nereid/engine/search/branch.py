"""One continuation of a prompt: which tokens may come next, and which would end it."""

import copy
from typing import NamedTuple

import numpy as np

from nereid.engine.outputs import Alternatives, FinishReason
from nereid.engine.request import Request
from nereid.engine.search import penalties
from nereid.engine.search.draws import Edit, Edits
from nereid.engine.search.grammar import Constraint
from nereid.engine.search.rows import Row
from nereid.engine.sequence import Sequence
from nereid.text.stops import StopFinder
from nereid.text.tokenizer import Tokenizer


class TokenChoice(NamedTuple):
    token: int
    finish_reason: FinishReason
    held: int  # bytes at the end of the text that may not be shown
    stops: StopFinder | None
    log_prob: float = 0
    alternatives: Alternatives | None = None


class Branch(Sequence):
    def __init__(
        self,
        request_id: str,
        request: Request,
        tokenizer: Tokenizer | None,
        constraint: Constraint | None,
    ) -> None:
        super().__init__(list(request.prompt), request.options.priority, request.options.cache_salt)
        self.request_id, self.request, self.constraint = request_id, request, constraint
        self.index = 0
        self.forgotten = 0  # tokens that the attention window has taken out of `tokens`
        self.has_ended = False
        self._tokenizer = tokenizer
        self._penalties = penalties.Penalties(request)
        self._stops = StopFinder(request.stop_words) if request.stop_words else None
        self._end_ids = list(request.eos_ids | request.stop_ids)
        self.forget_excess()

    @property
    def length(self) -> int:
        return len(self.tokens) + self.forgotten

    @property
    def made(self) -> int:
        return self.length - len(self.request.prompt)

    @property
    def room(self) -> int:
        """How many more tokens may be computed on top of these. Negative if not even these."""
        room, window = self.request.max_tokens - self.made - 1, self.request.window
        return min(room, window.size - len(self.tokens)) if window else room

    def forget_excess(self) -> None:
        if window := self.request.window:
            excess = window.excess(len(self.tokens))
            self.forgotten += excess.stop - excess.start
            del self.tokens[excess]

    @property
    def is_ready(self) -> bool:
        return self.constraint is None or self.constraint.is_ready()

    @property
    def follows_tokens(self) -> bool:
        """Whether the scores of a token depend on more than its position."""
        return self._penalties.follow_tokens or self.constraint is not None

    def supplied_draft(self) -> list[int]:
        """What is left of the request's own draft, while the reply keeps to it."""
        draft, made = self.request.supplied_draft, self.made
        if self.index or self.forgotten or made >= len(draft):
            return []
        return draft[made:] if self.tokens[len(self.request.prompt) :] == draft[:made] else []

    def scores(self, row: Row) -> Row:
        too_early = self.made < self.request.min_tokens
        if not (self._penalties.active or too_early or self.constraint):
            return row
        scores = row.copy()
        penalties.apply(self._penalties.edits(self.tokens), scores)
        if self.constraint:
            mask, ends = self.constraint.mask, self._end_ids
            end_scores = scores[ends]
            np.putmask(scores, mask.forbidden, -np.inf)
            if mask.must_end:  # whatever else the request says
                eos_ids = self.constraint.eos_ids
                eos = eos_ids[row[eos_ids].argmax()]
                scores[eos] = row[eos]
                return scores
            if mask.may_end:
                scores[ends] = end_scores
        if too_early:
            scores[self._end_ids] = -np.inf
        return scores

    def edits(self, depth: int) -> Edits | None:
        """What `scores` does without a grammar, for the token `depth` places after the next."""
        too_early = self.made + depth < self.request.min_tokens
        if not (self._penalties.active or too_early):
            return None
        edits = self._penalties.edits(self.tokens)
        if too_early:
            edits.shifts.append(Edit(np.array(self._end_ids, np.intp), -np.inf))
        return edits

    def consider(self, token: int) -> TokenChoice:
        """What would follow from this token. Nothing changes until `take`."""
        request, made = self.request, self.made + 1
        if token in request.eos_ids or (self.constraint and self.constraint.mask.must_end):
            return TokenChoice(token, "eos", len(self._text_of(token)), None)
        if token in request.stop_ids:
            return TokenChoice(token, "stop", len(self._text_of(token)), None)
        stops = copy.copy(self._stops) if self._stops else None
        if stops and stops.add(self._text_of(token), made >= request.min_tokens):
            return TokenChoice(token, "stop", stops.held, None)
        if made == request.max_tokens:
            return TokenChoice(token, "length", 0, None)
        return TokenChoice(token, "", stops.held if stops else 0, stops)

    def take(self, choice: TokenChoice, is_forked: bool) -> None:
        self.tokens.append(choice.token)
        self._penalties.keep(choice.token)
        self._stops = choice.stops
        if self.constraint and not choice.finish_reason:
            self.constraint = self.constraint.after(choice.token, is_forked)

    def fork(self) -> "Branch":
        other = copy.copy(self)
        other.tokens, other._penalties = list(self.tokens), self._penalties.fork()
        return other

    def _text_of(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""
