"""Guesses that the text goes on as it did when its ending last appeared."""

from nereid.engine.search.branch import Branch
from nereid.engine.speculation.drafter import Drafter, DraftRequest
from nereid.engine.tree import ROOT

MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)


class Ngram(Drafter):
    name = "ngram"

    def __init__(self) -> None:
        # A character for each token, so that `rfind` does the searching and no index is kept.
        self._texts: dict[Branch, str] = {}

    def propose(self, asks: list[DraftRequest]) -> None:
        for ask in asks:
            text = self._texts.get(ask.branch, "")
            text += "".join(map(chr, ask.branch.tokens[len(text) :]))
            self._texts[ask.branch] = text
            matched, after = _longest_match(text)
            node, period = ROOT, len(text) - after
            for depth in range(min(ask.nodes, ask.depth) if matched else 0):
                # The longer two passages have agreed, the likelier they go on agreeing.
                confidence = (matched + depth) / (matched + depth + 3)
                node = ask.tree.add(node, ord(text[after + depth % period]), confidence)

    def forget(self, branch: Branch) -> None:
        self._texts.pop(branch, None)


def _longest_match(text: str) -> tuple[int, int]:
    """How much of the text's ending appeared before, and where that last ended."""
    matched, after = 0, len(text) - 1
    for length in MATCH_LENGTHS:
        start = text.rfind(text[-length:], 0, after)
        if start < 0:
            break
        matched, after = length, start + length
    return matched, after
