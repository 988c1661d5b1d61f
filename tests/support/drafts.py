"""Watches what a drafter with weights proposes."""

import pytest


def record_drafts(llm):
    """Gives a list that gains a sequence's tokens and its tree of guesses with each draft."""
    drafter, drafts = llm._engine._speculator.auto._network, []
    propose = drafter.propose

    def propose_and_record(asks):
        propose(asks)
        drafts.extend((list(ask.branch.tokens), ask.tree) for ask in asks)

    drafter.propose = propose_and_record
    return drafts


def check_confidences(tree, logits_after, **tolerance):
    """Compares each node with `logits_after(path to its parent)`, and gives the tree's depth."""
    paths, shares = {-1: []}, {}
    for node, (parent, token) in enumerate(zip(tree.parents, tree.tokens, strict=True)):
        paths[node] = [*paths[parent], token]
        if parent not in shares:
            values, ids = logits_after(paths[parent]).topk(50)
            shares[parent] = dict(zip(ids.tolist(), values.softmax(0).tolist(), strict=True))
        assert tree.confidences[node] == pytest.approx(shares[parent][token], **tolerance)
    return max(map(len, paths.values()))
