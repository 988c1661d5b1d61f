"""Writes pieces of llguidance's Lark grammars."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

# What may be a single token of a tokenizer, such as <tool_call>, <|end|> or [ARGS].
MARK = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
ANY_TEXT = "/(?s:.*)/"

TokenFinder = Callable[[str], int | None]


def quoted(value: Any) -> str:
    """JSON, which for a text is also a Lark literal."""
    return msgspec.json.encode(value).decode()


def literal(text: str, token_of: TokenFinder) -> str:
    """Matches the text. A mark that is one token is given by id, as no literal matches it."""
    pieces = [(piece, token_of(piece)) for piece in MARK.split(text) if piece]
    return " ".join(
        f"<[{token}]>" if token is not None and MARK.fullmatch(piece) else quoted(piece)
        for piece, token in pieces
    )
