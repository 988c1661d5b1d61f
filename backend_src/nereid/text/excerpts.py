"""Detokenizing a stream without state: each excerpt carries all that its own text needs."""

import codecs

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

    def text(self, tokenizer: Tokenizer) -> str:
        earlier = b"".join(map(tokenizer.token_bytes, self.earlier_ids))
        data = earlier + b"".join(map(tokenizer.token_bytes, self.ids))
        start, end = len(earlier) - self.held_before, len(data) - self.held_after
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        decoder.decode(data[:start])  # already shown, but for a character left unfinished
        return decoder.decode(data[start:end], self.final)


class Excerpter:
    """Cuts one reply into excerpts whose texts join to the whole text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._earlier: list[int] = []
        self._held = 0

    def next(self, ids: list[int], held: int, final: bool) -> Excerpt:
        excerpt = Excerpt(self._earlier, ids, self._held, held, final)
        visible = [token for token in self._earlier + ids if self._tokenizer.token_bytes(token)]
        self._earlier, self._held = visible[-(held + _PARTIAL_BYTES) :], held
        return excerpt
