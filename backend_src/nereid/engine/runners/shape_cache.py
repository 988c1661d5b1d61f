"""Work in fixed shapes, each recorded once and then replayed."""

import logging
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from nereid.engine.runners.base import ShapeStats

log = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)
Ready = TypeVar("Ready")


class ShapeCache(Generic[Key, Ready]):
    def __init__(
        self, what: str, keys: list[Key], prepare: Callable[[Key], Ready], shape_stats: ShapeStats
    ) -> None:
        """`prepare` may run at any time between steps, so it must work on padding alone."""
        self.keys, self._shape_stats = keys, shape_stats
        self._what, self._prepare = what, prepare
        self._ready: dict[Key, Ready] = {}

    def warm(self, key: Key) -> None:
        if key not in self._ready:
            self._ready[key] = self._prepare(key)

    def __getitem__(self, key: Key) -> Ready:
        if key not in self._ready:
            log.warning("preparing a shape that the warm-up missed: %s %s", self._what, key)
            self._shape_stats.late_shapes += 1
            self.warm(key)
        return self._ready[key]
