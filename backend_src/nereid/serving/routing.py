"""Chooses a request's replica: by its conversation, then by cached prefix, then by load."""

import itertools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

from nereid.engine.pages import page_key, salt_key

# Prefixes are matched in spans of this many tokens, and reusing one is worth waiting behind one
# request. So a short system prompt counts for nothing.
SPAN_TOKENS = 128
# However long its prefix, a request joins no replica that is further ahead in requests than this.
MAX_LEAD = 8
# A prefix from which this many prompts have branched is worth computing on other replicas too.
COMMON_AFTER = 4
MAX_SPANS = 16384  # for each replica
MAX_CONVERSATIONS = 32768


class ReplicaLoad:
    """One replica's unfinished requests."""

    def __init__(self) -> None:
        self.priorities: dict[str, int] = {}  # by request
        self._counts: Counter[int] = Counter()

    def add(self, request_id: str, priority: int) -> None:
        self.priorities[request_id] = priority
        self._counts[priority] += 1

    def remove(self, request_id: str) -> None:
        self._counts[priority := self.priorities.pop(request_id)] -= 1
        if not self._counts[priority]:
            del self._counts[priority]

    def for_priority(self, priority: int) -> float:
        """How many requests would go before one of this priority. The rest only break ties."""
        ahead = sum(count for other, count in self._counts.items() if other <= priority)
        behind = len(self.priorities) - ahead
        return ahead + behind / (behind + 1)


class RoutingPolicy:
    """Remembers the prompts sent to each replica, as a guess at what it still has cached."""

    def __init__(self) -> None:
        self._conversation_replicas: OrderedDict[str, int] = OrderedDict()
        # For each replica and span, how many prompts matched just that far.
        self._spans: dict[int, OrderedDict[bytes, int]] = defaultdict(OrderedDict)
        self._last_chosen: dict[int, int] = defaultdict(int)
        self._clock = itertools.count(1)

    def choose(
        self, loads: Mapping[int, float], prompt: list[int], conversation: str = "", salt: str = ""
    ) -> int:
        """Picks a replica among the keys of `loads`, which counts their unfinished requests."""
        keys = _span_keys(prompt, salt)
        replica = self._conversation_replicas.get(conversation)
        if replica is None or replica not in loads:
            replica = min(loads, key=lambda each: self._rank(each, loads[each], keys))
        self._last_chosen[replica] = next(self._clock)
        self._note_prompt(replica, keys)
        if conversation:
            _remember(self._conversation_replicas, conversation, replica, MAX_CONVERSATIONS)
        return replica

    def forget(self, replica: int) -> None:
        """Drops the prefixes and conversations of a replica whose cache is gone."""
        self._spans[replica].clear()
        self._conversation_replicas = OrderedDict(
            item for item in self._conversation_replicas.items() if item[1] != replica
        )

    def _rank(self, replica: int, load: float, keys: list[bytes]) -> tuple[float, int, int]:
        matched = self._matched(replica, keys)
        is_common = matched and self._spans[replica][matched[-1]] >= COMMON_AFTER
        reused = 0 if is_common else len(matched)
        # Tied replicas take turns, or conversations that begin on an idle server would share one.
        return load - min(reused, MAX_LEAD), -reused, self._last_chosen[replica]

    def _matched(self, replica: int, keys: list[bytes]) -> list[bytes]:
        return list(itertools.takewhile(self._spans[replica].__contains__, keys))

    def _note_prompt(self, replica: int, keys: list[bytes]) -> None:
        spans = self._spans[replica]
        if matched := self._matched(replica, keys):
            spans[matched[-1]] += 1
        # Last span first, so that a prefix is forgotten from its end, as the engine's pages are.
        for key in reversed(keys):
            _remember(spans, key, spans.get(key, 0), MAX_SPANS)


def _span_keys(prompt: list[int], salt: str) -> list[bytes]:
    keys = [salt_key(salt)]
    for end in range(SPAN_TOKENS, len(prompt) + 1, SPAN_TOKENS):
        keys.append(page_key(keys[-1], prompt[end - SPAN_TOKENS : end]))
    return keys[1:]


def _remember(table: OrderedDict[Any, int], key: object, value: int, most: int) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > most:
        table.popitem(last=False)
