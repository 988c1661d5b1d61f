"""Lets a thought come before a guide, and closes a thought that has used up its budget."""

import copy

import numpy as np

from nereid.engine.request import Request
from nereid.engine.search.grammar import Constraint, GrammarMask, Grammars
from nereid.engine.search.guides import GUIDE_RULE
from nereid.engine.search.token_masks import including
from nereid.text.lark import ANY_TEXT, MARK, literal, quoted
from nereid.text.thoughts import ThoughtTracker
from nereid.text.tokenizer import Tokenizer

# The white space allowed around a thought. With no limit, a model could write it for ever.
SPACE = r"/[ \n]{1,2}/?"


def start_constraint(
    request_id: str, request: Request, grammars: Grammars, tokenizer: Tokenizer | None
) -> "Constraint | ThinkingBudget | None":
    """The constraint on a reply's first token, if the request has a guide or a thinking budget."""
    options, budget = request.options, request.options.thinking_budget
    is_asked = options.guide_after_thought or budget is not None
    state = tokenizer.thought_state(request.prompt) if tokenizer and is_asked else "closed"
    if state == "closed" or not (tokenizer and tokenizer.thought_marks):
        return grammars.start(request_id, options)
    if options.guided_decoding_guide_type and not options.guide_after_thought:
        return grammars.start(request_id, options)  # it leaves no room for a thought
    around = _thought_then_guide(tokenizer, is_open=state == "open")
    guide = grammars.start(request_id, options, around)
    if budget is None:
        return guide
    thought = ThoughtTracker(tokenizer.thought_marks, is_open=state == "open")
    return ThinkingBudget(budget, thought, guide, grammars, tokenizer)


def _thought_then_guide(tokenizer: Tokenizer, is_open: bool) -> str:
    assert tokenizer.thought_marks
    opening, closing = (literal(mark, tokenizer.token_named) for mark in tokenizer.thought_marks)
    first_mark = MARK.match(tokenizer.thought_marks.closing)
    if first_mark and (token := tokenizer.token_named(first_mark[0])) is not None:
        # The thought is matched by tokens, since it may hold special ones that have no text.
        thought = f"thought: <[^{token}]>* {closing}"
    else:
        thought = f"thought[lazy]: {ANY_TEXT} {quoted(tokenizer.thought_marks.closing)}"
    before = f"thought {SPACE}" if is_open else f"({SPACE} {opening} thought {SPACE})?"
    return f"start: {before} {GUIDE_RULE}\n{thought}"


class ThinkingBudget:
    """A `Constraint` for one place in a thought. It wraps the guide's, if the request has one."""

    def __init__(
        self,
        budget: int,
        thought: ThoughtTracker,
        guide: Constraint | None,
        grammars: Grammars,
        tokenizer: Tokenizer,
    ) -> None:
        self.eos_ids = grammars.eos_ids
        self._budget, self._thought, self._guide = budget, thought, guide
        self._tokenizer = tokenizer
        everything = np.full_like(grammars.maskable, -1)
        self._free = GrammarMask(everything, may_end=True, must_end=False)

    def is_ready(self) -> bool:
        return self._guide is None or self._guide.is_ready()

    @property
    def mask(self) -> GrammarMask:
        usual = self._guide.mask if self._guide else self._free
        if not self._thought.is_open or self._thought.tokens < self._budget:
            return usual
        closing = self._tokenizer.fragment(self._thought.unwritten_closing)
        allowed = including(np.zeros_like(usual.allowed), closing[:1]) & usual.allowed
        # The guide may first need the rest of a character.
        return GrammarMask(allowed, may_end=False, must_end=False) if allowed.any() else usual

    def after(self, token: int, is_forked: bool) -> "Constraint | ThinkingBudget | None":
        following = copy.copy(self)
        following._guide = self._guide and self._guide.after(token, is_forked)
        following._thought = copy.copy(self._thought)
        following._thought.add(self._tokenizer.written(token))
        return following._guide if following._thought.is_over else following

    def abandon(self) -> None:
        if self._guide:
            self._guide.abandon()
