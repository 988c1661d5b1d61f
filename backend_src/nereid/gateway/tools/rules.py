"""A Lark grammar as it is being written."""

from collections.abc import Callable

from nereid.gateway.api_error import ApiError
from nereid.options import MAX_GUIDE_CHARACTERS
from nereid.text.lark import MARK, TokenFinder, literal, quoted


def check_size(characters: int) -> None:
    if characters > MAX_GUIDE_CHARACTERS:
        raise ApiError(
            f"tools: to be enforced, their grammar may have {MAX_GUIDE_CHARACTERS} characters"
        )


class GrammarRules:
    def __init__(self, token_of: TokenFinder) -> None:
        self.token_of = token_of
        self._lines: list[str] = []
        self._names: dict[object, str] = {}
        self._size = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def literal(self, text: str) -> str:
        return literal(text, self.token_of)

    def rule(self, *alternatives: str) -> str:
        """Names a rule. An alternative may be empty."""
        body = " | ".join(alternative.strip() or '""' for alternative in alternatives)
        return self._define(body, "r", lambda: body)

    def recursive_rule(self, key: object, write: Callable[[], str]) -> str:
        """Names a rule whose body may ask for the same key."""
        return self._define(key, "r", write)

    def terminal(self, expression: str) -> str:
        return self._define(("terminal", expression), "T", lambda: expression)

    def text_then(self, terminal: str, closer: str) -> str:
        """Matches a terminal's text up to the first `closer`, and that."""
        for found in MARK.finditer(closer):
            if self.token_of(found[0]) is not None:  # which ends any text by itself
                before, rest = closer[: found.start()], closer[found.start() :]
                text = self.terminal(f"{terminal} {quoted(before)}") if before else terminal
                return f"{text} {self.literal(rest)}"
        return self.spelled_text_then(terminal, closer)

    def spelled_text_then(self, terminal: str, closer: str) -> str:
        """As `text_then`, for a closer that is spelled with ordinary tokens."""
        body = f"{terminal} {quoted(closer)}"
        return self._define(("lazy", body), "r", lambda: body, "[lazy]")

    def _define(self, key: object, prefix: str, write: Callable[[], str], option: str = "") -> str:
        if key not in self._names:
            name = self._names[key] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{name}{option}: {write()}")
            self._size += len(self._lines[-1])
            check_size(self._size)
        return self._names[key]
