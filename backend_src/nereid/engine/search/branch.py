"""One continuation of a prompt: which tokens may come next, and which would end it."""

import copy

import numpy as np
from msgspec import Struct

from nereid.engine.biases import MAX_WORD_TOKENS
from nereid.engine.outputs import Alternatives, FinishReason
from nereid.engine.request import Request
from nereid.engine.search import penalties
from nereid.engine.search.draws import Edits
from nereid.engine.search.grammar import Constraint
from nereid.engine.search.rows import Row
from nereid.engine.search.thoughts import ThinkingBudget
from nereid.engine.search.token_masks import including
from nereid.engine.sequence import Sequence
from nereid.engine.tree import DraftTree
from nereid.ops.state_slots import NO_SLOT
from nereid.text.stops import StopFinder
from nereid.text.tokenizer import Tokenizer


class TokenChoice(Struct, frozen=True, gc=False):
    """A candidate for the next token, and what taking it would do to the reply."""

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
        constraint: Constraint | ThinkingBudget | None,
    ) -> None:
        super().__init__(list(request.prompt), request.options.priority, request.options.cache_salt)
        self.request_id, self.request, self.constraint = request_id, request, constraint
        self.images = request.images
        self.lora_version = request.lora.version if request.lora else b""
        self.index = 0
        self.forgotten = 0  # tokens that the attention window has taken out of `tokens`
        self.has_ended = False
        self._tokenizer = tokenizer
        self._penalties = penalties.Penalties(request)
        self._stops = StopFinder(request.stop_words) if request.stop_words else None
        self._end_ids = list(request.eos_ids | request.stop_ids)
        self._end_bans = np.array([(end, -np.inf) for end in self._end_ids], np.float32).reshape(
            -1, 2
        )
        self.forget_excess()

    @property
    def length(self) -> int:
        return len(self.tokens) + self.forgotten

    @property
    def generated(self) -> int:
        return len(self.tokens) + self.forgotten - len(self.request.prompt)

    @property
    def room(self) -> int:
        """How many tokens may be computed after the known ones. Negative if those are too many."""
        room, window = self.request.max_tokens - self.generated - 1, self.request.window
        return min(room, window.size - len(self.tokens)) if window else room

    def forget_excess(self) -> None:
        """Drops the tokens that no longer fit in the attention window."""
        if window := self.request.window:
            excess = window.excess(len(self.tokens))
            self.forgotten += excess.stop - excess.start
            del self.tokens[excess]

    @property
    def is_ready(self) -> bool:
        has_weights = not self.lora_version or self.lora_slot != NO_SLOT
        return (self.constraint is None or self.constraint.is_ready()) and has_weights

    @property
    def must_end(self) -> bool:
        """Whether its grammar is complete. The best EOS then follows, whatever the request says."""
        return self.constraint is not None and self.constraint.mask.must_end

    def supplied_draft(self) -> list[int]:
        """What is left of the request's own draft, while the reply keeps to it."""
        draft, generated = self.request.supplied_draft, self.generated
        if self.index or self.forgotten or generated >= len(draft):
            return []
        return (
            draft[generated:]
            if self.tokens[len(self.request.prompt) :] == draft[:generated]
            else []
        )

    def scores(self, row: Row) -> Row:
        if not (edits := self.edits()):
            return row
        scores = row.copy()
        penalties.apply(edits, scores)
        if self.must_end:
            scores[np.arange(len(scores)) != scores.argmax()] = -np.inf
        return scores

    def edits(self) -> Edits | None:
        """The biases, penalties and mask for the next token's logits, if there are any."""
        if not (self.constraint or self._penalties.active or self.request.min_tokens):
            return None
        if not self.constraint:
            return self._edits_after(self._penalties, self.tokens, 0)
        mask = self.constraint.mask
        if mask.must_end:
            return Edits(allowed=including(mask.allowed, self.constraint.eos_ids))
        allowed = including(mask.allowed, self._end_ids) if mask.may_end else mask.allowed
        edits = self._edits_after(self._penalties, self.tokens, 0) or Edits()
        return Edits(edits.biases, edits.seen, edits.penalties, allowed)

    def draft_edits(self, draft: DraftTree) -> list[Edits | None]:
        """`edits` after each node of a draft, were it accepted, for a branch with no grammar."""
        tail = self.tokens[-MAX_WORD_TOKENS:]
        paths = [(self._penalties, tail)]
        for token, parent in zip(draft.tokens, draft.parents, strict=True):
            own, tokens = paths[parent + 1]
            if own.active:
                own = own.fork()
                own.keep(token)
            paths.append((own, [*tokens, token]))
        return [self._edits_after(own, path, len(path) - len(tail)) for own, path in paths[1:]]

    def _edits_after(self, own: penalties.Penalties, tokens: list[int], depth: int) -> Edits | None:
        if self.request.min_tokens and self.generated + depth < self.request.min_tokens:
            edits = own.edits(tokens)
            return Edits([*edits.biases, self._end_bans], edits.seen, edits.penalties)
        return own.edits(tokens) if own.active else None

    def consider(self, token: int) -> TokenChoice:
        """Works out whether this token would end the reply. Nothing changes until `take`."""
        request, generated = self.request, self.generated + 1
        if token in request.eos_ids or self.must_end:
            return TokenChoice(token, "eos", len(self._text_of(token)), None)
        if token in request.stop_ids:
            return TokenChoice(token, "stop", len(self._text_of(token)), None)
        stops = copy.copy(self._stops) if self._stops else None
        if stops and stops.add(self._text_of(token), generated >= request.min_tokens):
            return TokenChoice(token, "stop", stops.held, None)
        if generated == request.max_tokens:
            return TokenChoice(token, "length", 0, None)
        return TokenChoice(token, "", stops.held if stops else 0, stops)

    def take(self, choice: TokenChoice, is_forked: bool) -> None:
        self.tokens.append(choice.token)
        self._penalties.keep(choice.token)
        self._stops = choice.stops
        if self.constraint and not choice.finish_reason:
            self.constraint = self.constraint.after(choice.token, is_forked)

    def take_if_uneventful(self, token: int) -> bool:
        """A fast path for `consider` and `take`. Declines if the token could end the reply."""
        is_last = self.generated + 1 == self.request.max_tokens
        if self._stops or self.constraint or is_last or token in self._end_ids:
            return False
        self.tokens.append(token)
        if self._penalties.active:
            self._penalties.keep(token)
        return True

    def fork(self) -> "Branch":
        other = copy.copy(self)
        other.tokens, other._penalties = list(self.tokens), self._penalties.fork()
        return other

    def _text_of(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""
