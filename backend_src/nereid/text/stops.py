"""Finds stop words in a reply as it grows. It works on bytes, as tokens may split characters."""

from collections.abc import Iterable


class StopFinder:
    def __init__(self, words: Iterable[str]) -> None:
        self._words = [word.encode() for word in words]
        self._tail = b""

    @property
    def held(self) -> int:
        """How many of the last bytes may not be shown: a stop word, or what may become one."""
        return len(self._tail)

    def add(self, piece: bytes, may_stop: bool) -> bool:
        """Takes the next token's bytes, and returns whether a stop word ends the reply here."""
        text = self._tail + piece
        found = [(at + len(word), at) for word in self._words if (at := text.find(word)) >= 0]
        if found and may_stop:
            # The word that is complete first wins, so the cut does not depend on token borders.
            self._tail = text[min(found)[1] :]
            return True
        self._tail = text
        while self._tail and not any(
            word.startswith(self._tail) and word != self._tail for word in self._words
        ):
            self._tail = self._tail[1:]
        return False
