"""Keeps one compiled copy of each guide that open requests have, and bounds their memory."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable

from llguidance import LLMatcher

from nereid.engine.search.guides import allowed_tokens
from nereid.errors import Overloaded

# An ordinary schema is below this. Such guides are bounded only by the queue's length.
LARGE_BYTES = 1 << 20
MAX_HELD_BYTES = 256 << 20  # of the large ones


class SharedGuide:
    """A guide at a reply's start, which is compiled once. Any thread may use it."""

    def __init__(self, make_matcher: Callable[[], LLMatcher]) -> None:
        self.size = 0  # in bytes, once there is room for it
        self._make_matcher = make_matcher
        self._matcher: LLMatcher | None = None
        self._lock = threading.Lock()

    def new_matcher(self) -> LLMatcher:
        with self._lock:
            if self._matcher is None:
                matcher = self._make_matcher()
                allowed_tokens(matcher)  # much of a guide is built only now, and copies share it
                self._matcher = matcher
            return self._matcher.deep_copy()


class SharedGuides:
    """Only `reserve` may be called off the engine's thread."""

    def __init__(self) -> None:
        self._guides: dict[Hashable, SharedGuide] = {}
        self._keys: dict[str, Hashable] = {}  # by request id
        self._holders: Counter[Hashable] = Counter()
        self._reserving = threading.Lock()

    def held_bytes(self, above: int = 0) -> int:
        return sum(guide.size for guide in self._guides.copy().values() if guide.size > above)

    def hold(
        self, request_id: str, key: Hashable, make_matcher: Callable[[], LLMatcher]
    ) -> SharedGuide:
        self._keys[request_id] = key
        self._holders[key] += 1
        return self._guides.setdefault(key, SharedGuide(make_matcher))

    def release(self, request_id: str) -> None:
        if (key := self._keys.pop(request_id, None)) is not None:
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key], self._guides[key]

    def reserve(self, guide: SharedGuide, size: int) -> None:
        """A large guide may take half of what is left, so that it leaves room for smaller ones."""
        with self._reserving:
            may_refuse = size > LARGE_BYTES and not guide.size
            if may_refuse and 2 * size > MAX_HELD_BYTES - (held := self.held_bytes(LARGE_BYTES)):
                raise Overloaded(
                    f"guided_decoding_guide: it needs {size / 2**20:.1f} MiB, and other requests' "
                    f"guides hold {held >> 20} MiB of the {MAX_HELD_BYTES >> 20} allowed"
                )
            guide.size = size
