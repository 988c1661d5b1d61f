"""What EAGLE and MTP share: a small decoder that continues the model's hidden states."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from nereid.engine.sequence import Segment
from nereid.engine.speculation.drafter import DraftRequest, Guesses, LevelDrafter, Pick
from nereid.engine.tree import ROOT


class FeatureDrafter(LevelDrafter):
    """A drafter whose cache entries each pair a position's feature with the next token."""

    @abstractmethod
    def run(self, segments: list[Segment], features: Tensor) -> Tensor:
        """Takes a feature for each token, and gives the next one for each output row."""

    @abstractmethod
    def guesses(self, features: Tensor) -> list[Guesses]: ...

    def grow_from(
        self,
        contexts: dict[DraftRequest, tuple[list[int], int]],
        root_features: Callable[[], Tensor],
    ) -> None:
        """Grows the trees. A context is its pages, and their entries after `root_features` ran."""
        features: dict[Pick, Tensor] = {}
        # The nodes in the drafter's pages: where each is, and its parent's place.
        places: dict[Pick, int] = {(ask, ROOT): ROOT for ask in contexts}
        parents: dict[DraftRequest, list[int]] = defaultdict(list)

        def next_features(picks: list[Pick]) -> Tensor:
            segments: dict[DraftRequest, Segment] = {}
            for ask, node in picks:
                (pages, entries), own = contexts[ask], parents[ask]
                segment = segments.setdefault(ask, Segment(pages, entries + len(own), [], 0, own))
                segment.tokens.append(ask.tree.tokens[node])
                segment.output_rows += 1
                places[ask, node] = len(own)
                own.append(places[ask, ask.tree.parents[node]])
            inputs = torch.stack([features[ask, ask.tree.parents[node]] for ask, node in picks])
            return self.run(list(segments.values()), inputs)

        def expand(level: int, picks: list[Pick]) -> list[Guesses]:
            outputs = next_features(picks) if level else root_features()
            features.update(zip(picks, outputs, strict=True))
            return self.guesses(outputs)

        self.grow(list(contexts), expand)
