"""Whether a response fits in the shared memory through which a stub talks to Triton."""

import os

from nereid.errors import NereidError

# The region starts at this size and grows by it, so only a large response needs more.
GROWTH_BYTES = 1 << 20
LARGE_BYTES = 64 << 10


class StubRegion:
    """It never shrinks, so the room that one response has made serves later ones."""

    def __init__(self) -> None:
        self._largest = LARGE_BYTES

    def check_room(self, size: int) -> None:
        """Asks first: a last response that fails closes its sender, and no error can follow."""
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
