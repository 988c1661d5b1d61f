"""Finds a gap among a request's chunks, so that a stream with one never ends as a success."""

from collections import OrderedDict

from nereid.errors import NereidError

# A request that fails sends no last chunk. Open ones keep sending, so the quietest are forgotten.
SPARE_ENTRIES = 4096


class ChunkOrder:
    def __init__(self, max_requests: int) -> None:
        self._size = max_requests + SPARE_ENTRIES
        self._expected: OrderedDict[str, int] = OrderedDict()

    def check(self, request_id: str, number: int, is_last: bool) -> None:
        """Raises unless this is the request's next chunk, and so for every one after a gap."""
        if number != self._expected.pop(request_id, 0):
            raise NereidError("a part of the reply was lost inside the server")
        if not is_last:
            self._expected[request_id] = number + 1
            if len(self._expected) > self._size:
                self._expected.popitem(last=False)

    def note_lost(self, request_id: str) -> None:
        self._expected.pop(request_id, None)
