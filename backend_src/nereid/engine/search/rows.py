"""Arithmetic on one row of logits. Rows go one by one, so no result depends on the batch."""

import numpy as np
from numpy.typing import NDArray

Row = NDArray[np.float32]
Ids = NDArray[np.intp]


def log_softmax(logits: Row) -> Row:
    shifted: Row = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def top_k(scores: Row, k: int) -> Ids:
    """The ids of the k best scores and of any that tie with them, in rising order."""
    if k >= len(scores):
        return np.arange(len(scores))
    # The k-th best of a sample is no better than the k-th best of all, and is cheaper to find.
    sample = scores[:: 16 if len(scores) > 64 * k else 1]
    floor = max(np.partition(sample, -k)[-k], np.finfo(np.float32).min)  # leaves banned ones out
    ids = np.flatnonzero(scores >= floor)
    if len(ids) > k:
        ids = ids[scores[ids] >= np.partition(scores[ids], -k)[-k]]
    return ids


def ranked(scores: Row, k: int) -> Ids:
    """The ids of at most k tokens that are not banned, best first."""
    ids = top_k(scores, k)
    ids = ids[scores[ids] > -np.inf]
    best: Ids = ids[np.argsort(-scores[ids], kind="stable")[:k]]
    return best
