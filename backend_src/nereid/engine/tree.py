"""A draft: guesses at the next tokens. A chain is a tree with one path."""

from collections.abc import Iterable

ROOT = -1  # the last known token


class DraftTree:
    """Nodes are numbered as they are added, so a parent comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.confidences: list[float] = []  # the chance that a node is right if its parent is
        self.chances: list[float] = []  # the chance that a node's whole path is right
        self._nodes: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, confidence: float = 1) -> int:
        """Adds a child to `parent`, unless it has one with this token, and gives its number."""
        node = self._nodes.setdefault((parent, token), len(self.tokens))
        if node == len(self.tokens):
            self.tokens.append(token)
            self.parents.append(parent)
            self.confidences.append(confidence)
            self.chances.append(confidence * (1 if parent == ROOT else self.chances[parent]))
        return node

    def add_chain(self, tokens: Iterable[int]) -> None:
        parent = ROOT
        for token in tokens:
            parent = self.add(parent, token)

    def child(self, parent: int, token: int) -> int | None:
        return self._nodes.get((parent, token))

    def follow(self, tokens: list[int]) -> list[int]:
        """The nodes that these tokens pass, as far as the tree has them."""
        path = [ROOT]
        for token in tokens:
            if (node := self.child(path[-1], token)) is None:
                break
            path.append(node)
        return path[1:]

    def best(self, count: int) -> "DraftTree":
        """The likeliest nodes. No child is likelier than its parent, so they are connected."""
        if count >= len(self):
            return self
        ranked = sorted(range(len(self)), key=lambda node: -self.chances[node])
        pruned, renumbered = DraftTree(), {ROOT: ROOT}
        for node in sorted(ranked[:count]):
            parent = renumbered[self.parents[node]]
            renumbered[node] = pruned.add(parent, self.tokens[node], self.confidences[node])
        return pruned
