"""Token ids to bytes and text, from the vocabulary that the gateway fetches from Triton."""

import codecs
from collections.abc import Iterable
from functools import cached_property

from nereid.text.lark import MARK
from nereid_client import Token

_UNKNOWN = Token(b"", is_special=True)


def finite(log_prob: float) -> float:
    """Replaces minus infinity, which JSON lacks, with OpenAI's number for it."""
    return max(log_prob, -9999.0)


class Vocabulary:
    def __init__(self, tokens: list[Token]) -> None:
        self._tokens = tokens

    def __getitem__(self, token: int) -> Token:
        """An id that the model has but its tokenizer lacks is an empty special token."""
        return self._tokens[token] if 0 <= token < len(self._tokens) else _UNKNOWN

    def __len__(self) -> int:
        return len(self._tokens)

    def token_of_mark(self, mark: str) -> int | None:
        """The id of a mark such as <tool_call>, if it is one token."""
        return self._marks.get(mark)

    def label(self, token: int) -> str:
        """A token's text. Parts of characters are escaped as at OpenAI, so no two look alike."""
        data = self[token].data
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def data(self, ids: Iterable[int]) -> bytes:
        """The tokens' bytes joined, without special tokens."""
        return b"".join(token.data for token in map(self.__getitem__, ids) if not token.is_special)

    def text(self, ids: Iterable[int]) -> str:
        return self.data(ids).decode(errors="replace")

    def stop_word(self, ids: list[int], words: Iterable[str]) -> str | None:
        """Which of the stop words the last token completed. Of several, the first to end."""
        text, known = self.data(ids), len(self.data(ids[:-1]))
        ends = [
            (at + len(word), at, word)
            for word in map(str.encode, filter(None, words))
            if (at := text.find(word, max(0, known - len(word) + 1))) >= 0
        ]
        return min(ends)[2].decode() if ends else None

    @cached_property
    def _marks(self) -> dict[str, int]:
        ids = (at for at, token in enumerate(self._tokens) if token.data[:1] in b"<[")
        return {name: at for at in ids if MARK.fullmatch(name := self.label(at))}


class IncrementalDetokenizer:
    """Gives each token of a sequence the characters that it completes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int, is_last: bool = False) -> str:
        data, is_special = self._vocabulary[token]
        return self._decoder.decode(b"" if is_special else data, is_last)
