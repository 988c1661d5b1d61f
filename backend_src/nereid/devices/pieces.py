"""Captures work as a vendor's graphs, in pieces around what runs on the host."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nereid.devices.base import Work
from nereid.ops.interface import Ops


def capture_in_pieces(
    work: Work, ops: Ops, begin_graph: Callable[[], Any], wrap: Callable[[Work], Work] = lambda w: w
) -> Work:
    """`begin_graph` gives a graph that is capturing. `wrap` is applied to the host's work."""
    pieces: list[Work] = []
    graph: Any = None

    def split(host_work: Work) -> None:
        nonlocal graph
        graph.capture_end()
        graph = begin_graph()
        pieces.extend([wrap(host_work), graph.replay])

    with ops.interrupted_by(split), _no_collection():
        graph = begin_graph()
        pieces.append(graph.replay)
        try:
            work()
        finally:
            graph.capture_end()
    return lambda: [piece() for piece in pieces]


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing another graph in the midst of a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
