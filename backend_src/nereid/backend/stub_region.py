"""Whether a response fits in the shared memory through which a stub talks to Triton."""

import os

from nereid.errors import NereidError

# The region starts at this size and grows by it, so only a large response needs more.
GROWTH_BYTES = 1 << 20
LARGE_BYTES = 64 << 10


class StubRegion:
    """Tracks the region's size. It never shrinks, so room made for one response serves others."""

    def __init__(self) -> None:
        self._largest = LARGE_BYTES

    def check_room(self, size: int) -> None:
        """Raises if a response would not fit. After a failed last send no error could follow."""
        if size <= self._largest:
            return
        room = os.statvfs("/dev/shm")
        free = room.f_bavail * room.f_frsize
        if room.f_blocks and free < size + GROWTH_BYTES:  # no blocks means no limit
            raise NereidError(
                f"the reply could not be sent: it has {size} bytes, and the server's shared memory "
                f"(/dev/shm) has {free} free"
            )
        self._largest = size
