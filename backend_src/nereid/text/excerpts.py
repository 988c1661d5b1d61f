"""Detokenizing a stream without state: each excerpt carries all that its own text needs."""

from codecs import utf_8_decode
from collections.abc import Iterator

from msgspec import Struct

from nereid.text.tokenizer import Tokenizer

# An unfinished UTF-8 character is at most this long.
_PARTIAL_BYTES = 3


class Excerpt(Struct, array_like=True):
    """Some new tokens of a reply. The held counts are bytes kept back for stop words."""

    earlier_ids: list[int]
    ids: list[int]
    held_before: int
    held_after: int
    final: bool

    def text(self, tokenizer: Tokenizer, with_special: bool = False) -> str:
        earlier = b"".join(map(tokenizer.token_bytes, self.earlier_ids))
        data = earlier + b"".join(map(tokenizer.token_bytes, self.ids))
        start, end = len(earlier) - self.held_before, len(data) - self.held_after
        # The bytes before `start` were already shown, except for a character left unfinished.
        text, (_, at) = "", utf_8_decode(data[:start], "replace")
        for offset, name in self._special(tokenizer, start, end) if with_special else ():
            before, size = utf_8_decode(data[at:offset], "replace")
            text, at = text + before + name, at + size
        return text + utf_8_decode(data[at:end], "replace", self.final)[0]

    def _special(self, tokenizer: Tokenizer, start: int, end: int) -> Iterator[tuple[int, str]]:
        """The byte offset and name of each special token that no held text stands before."""
        offset = 0
        for place, token in enumerate(self.earlier_ids + self.ids):
            offset += (size := len(tokenizer.token_bytes(token)))
            if not size and offset <= end and (offset > start or place >= len(self.earlier_ids)):
                yield offset, tokenizer.token_name(token).decode()


class Excerpter:
    """Cuts one reply into excerpts whose texts join to the whole text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._earlier: list[int] = []
        self._held = 0

    def next(self, ids: list[int], held: int, final: bool) -> Excerpt:
        excerpt = Excerpt(self._earlier, ids, self._held, held, final)
        needed, size = [], 0
        for token in reversed(self._earlier + ids):
            if size >= held + _PARTIAL_BYTES:
                break
            data = self._tokenizer.token_bytes(token)
            if data or size < held:  # a special token waits with the held text before it
                needed.append(token)
            size += len(data)
        self._earlier, self._held = needed[::-1], held
        return excerpt
