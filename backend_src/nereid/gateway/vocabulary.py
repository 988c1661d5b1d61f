"""What each token stands for."""

import codecs
from collections.abc import Iterable

from nereid_client import Token

_UNKNOWN = Token(b"", is_special=True)


class Vocabulary:
    def __init__(self, tokens: list[Token]) -> None:
        self._tokens = tokens

    def __getitem__(self, token: int) -> Token:
        """A model may have more ids than its tokenizer."""
        return self._tokens[token] if 0 <= token < len(self._tokens) else _UNKNOWN

    def label(self, token: int) -> str:
        """Parts of characters are written as OpenAI writes them, so no two look alike."""
        data = self[token].data
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def text(self, ids: Iterable[int]) -> str:
        """Without special tokens."""
        tokens = map(self.__getitem__, ids)
        return b"".join(x.data for x in tokens if not x.is_special).decode(errors="replace")


class Speller:
    """Gives each token of a sequence the characters that it completes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int, is_last: bool = False) -> str:
        data, is_special = self._vocabulary[token]
        return self._decoder.decode(b"" if is_special else data, is_last)
