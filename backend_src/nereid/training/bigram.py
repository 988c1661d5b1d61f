"""The baseline that a trained drafter must beat: a table of what followed each token."""

import itertools
from collections import Counter, defaultdict

from nereid.engine.speculation.drafter import GUESSES, DraftRequest, Guesses, LevelDrafter, Pick
from nereid.training.corpus import Transcript


class Bigram(LevelDrafter):
    name = "draft"

    def __init__(self, texts: list[Transcript]) -> None:
        followers: dict[int, Counter[int]] = defaultdict(Counter)
        for text in texts:
            for token, following in itertools.pairwise(text.tokens[text.prompt_length :]):
                followers[token][following] += 1
        self._guesses = {token: _guesses(counts) for token, counts in followers.items()}
        self._for_unseen = _guesses(Counter(t for c in followers.values() for t in c.elements()))

    def propose(self, asks: list[DraftRequest]) -> None:
        def expand(level: int, picks: list[Pick]) -> list[Guesses]:
            tokens = (ask.token_at(node) for ask, node in picks)
            return [self._guesses.get(token, self._for_unseen) for token in tokens]

        self.grow(asks, expand)


def _guesses(counts: Counter[int]) -> Guesses:
    best = counts.most_common(GUESSES)
    # The total is raised by one, so that a pair seen once is not taken for certain.
    return [token for token, _ in best], [count / (counts.total() + 1) for _, count in best]
