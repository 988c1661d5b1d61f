"""Reads text that arrives in pieces, for parsers that are written as if it were all there.

A method that returns a `Reading` is a generator, which yields whenever it needs more text. So a
parser calls it with `yield from`, and is resumed where it stood when the next piece comes.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self._text, self._at, self._is_last = "", 0, False
        self._recording: list[str] | None = None

    def add(self, text: str, is_last: bool) -> None:
        self._text, self._at, self._is_last = self._text[self._at :] + text, 0, is_last

    def pass_until(self, marks: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Gives `sink` the text before the first mark. Returns the mark, unread, or "" if none."""
        while True:
            found, undecided = _pattern(marks).search(self._text, self._at), self._undecided(marks)
            is_found = found is not None and found.start() < undecided
            if length := (found.start() if found and is_found else undecided) - self._at:
                sink(self.advance(length))
            if found and is_found:
                return found[0]
            if self._is_last:
                return ""
            yield

    def read_until(self, *marks: str) -> Reading[tuple[str, str]]:
        """Returns the text before the first mark, and the mark, which is left unread."""
        pieces: list[str] = []
        mark = yield from self.pass_until(marks, pieces.append)
        return "".join(pieces), mark

    def peek(self, *marks: str) -> Reading[str]:
        """Returns the longest of the marks that comes next, or ""."""
        while not self._is_last and self._is_undecided_at(self._at, marks):
            yield
        found = _pattern(marks).match(self._text, self._at)
        return found[0] if found else ""

    def take(self, *marks: str) -> Reading[str]:
        """As `peek`, and reads the mark."""
        return self.advance(len((yield from self.peek(*marks))))

    def take_space(self) -> Reading[str]:
        pieces = []
        while True:
            found = _SPACE.match(self._text, self._at)
            pieces.append(self.advance(len(found[0]) if found else 0))
            if self._at < len(self._text) or self._is_last:
                return "".join(pieces)
            yield

    def advance(self, length: int) -> str:
        """Reads text that is known to be there, such as a mark that was just found."""
        taken = self._text[self._at : self._at + length]
        self._at += length
        if self._recording is not None:
            self._recording.append(taken)
        return taken

    def record(self) -> None:
        """Keeps what is read from here on, as it may turn out to be no call but plain text."""
        self._recording = []

    def stop_recording(self) -> str:
        recording, self._recording = self._recording, None
        return "".join(recording or ())

    def _undecided(self, marks: tuple[str, ...]) -> int:
        """Where the text ends in what may become a mark, or else its length."""
        end = len(self._text)
        places = range(max(self._at, end - _longest(marks) + 1), 0 if self._is_last else end)
        return next((at for at in places if self._is_undecided_at(at, marks)), end)

    def _is_undecided_at(self, at: int, marks: tuple[str, ...]) -> bool:
        return self._text[at : at + _longest(marks)] in _beginnings(marks)


@cache
def _pattern(marks: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))) or "(?!)")


@cache
def _longest(marks: tuple[str, ...]) -> int:
    return max(map(len, marks), default=0)


@cache
def _beginnings(marks: tuple[str, ...]) -> frozenset[str]:
    return frozenset(mark[:length] for mark in marks for length in range(len(mark)))
