"""Where the parts of each reply wait for its client, within a bound for each worker."""

import asyncio
from collections import Counter
from enum import Enum, auto

from nereid.feed_protocol import FeedPart
from nereid.gateway.workers import SharedCounts, Workers
from nereid_client import Completion, Overloaded

# A feed is shared, so it cannot wait for a slow client.
MAX_UNREAD_BYTES = 128 << 20
PART_BYTES = 256  # what holding a part costs, beside its outputs


class StreamEnd(Enum):
    """Which of the two gRPC streams that can bring a reply has ended."""

    CALL = auto()
    FEED = auto()


# What a request hears, from the feed and from its own call.
Inbox = asyncio.Queue[FeedPart | Completion | Exception | StreamEnd]


class UnreadParts:
    """Counts the bytes of feeds' parts. Past the bound, the reply of the fullest inbox fails."""

    def __init__(self, workers: Workers) -> None:
        self._bytes: Counter[Inbox] = Counter()
        self._bytes_in_worker, self._gauge = 0, SharedCounts(workers, 1)

    def bytes_in_all_workers(self) -> int:
        return self._gauge.total()

    def admit(self, inbox: Inbox) -> None:
        self._bytes[inbox] = 0

    def put(self, inbox: Inbox, part: FeedPart) -> bool:
        """Queues a part, and returns False if its reply has been dropped for being unread."""
        if inbox in self._bytes:
            inbox.put_nowait(part)
            self._count(inbox, PART_BYTES + len(part.outputs))
        while self._bytes_in_worker > MAX_UNREAD_BYTES:
            ((fullest, _),) = self._bytes.most_common(1)
            self.discard(fullest)
            message = f"the client reads too slowly: {MAX_UNREAD_BYTES} bytes wait, the limit"
            fullest.put_nowait(Overloaded(message))
        return inbox in self._bytes

    def note_read(self, inbox: Inbox, part: FeedPart) -> None:
        self._count(inbox, -PART_BYTES - len(part.outputs))

    def discard(self, inbox: Inbox) -> None:
        self._count(inbox, -self._bytes[inbox])
        del self._bytes[inbox]
        while not inbox.empty():
            inbox.get_nowait()
            inbox.task_done()

    def _count(self, inbox: Inbox, size: int) -> None:
        self._bytes[inbox] += size
        self._bytes_in_worker += size
        self._gauge.add(0, size)
