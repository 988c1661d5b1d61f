"""One image on its way through the vision tower, a turn at a time.

It has a thread so that transformers' code can be paused between two products. The thread runs only
while the engine waits for it, so the two never compete for the cores or disturb a graph's capture.
"""

import threading
import time
from queue import SimpleQueue

from torch import Tensor

from nereid.devices import Device
from nereid.errors import Cancelled
from nereid.model.vision import VisionTower
from nereid.text.images import ImageFile, decode


class Undecodable(Exception):
    """The file's header is valid, but its pixels cannot be read."""


class Encoding(threading.Thread):
    def __init__(self, device: Device, tower: VisionTower, file: ImageFile) -> None:
        super().__init__(daemon=True)
        self.is_prepared = False  # it is decoded and scaled, which the thread does unasked
        self.result: Tensor | Exception | None = None
        self._device, self._tower, self._file = device, tower, file
        self._turns: SimpleQueue[float | None] = SimpleQueue()
        self._is_resting = threading.Event()
        self._turn_ends = 0.0
        self.start()

    def take_turn(self, seconds: float) -> None:
        """Lets the tower run for about that long, and waits for it."""
        if self._is_resting.is_set() and self.result is None:
            self._is_resting.clear()
            self._turns.put(seconds)
        # On a CPU one product can take seconds. It is then left to end beside the next steps.
        self._is_resting.wait(3 * seconds if self._device.kind == "cpu" else None)

    def abandon(self) -> None:
        self._turns.put(None)

    def run(self) -> None:
        try:
            try:
                image = decode(self._file)
            except Exception as cause:  # Pillow raises many types for a damaged file
                raise Undecodable(cause) from None
            inputs = self._tower.prepare(image)
            del image
            self._device.make_current()
            self.result = self._tower.encode(inputs, self._pause_if_due)
        except Exception as error:
            self.result = error.with_traceback(None)  # the frames would hold the activations
        self._is_resting.set()

    def _pause_if_due(self, latest: Tensor) -> None:
        if not latest.is_cpu:  # a turn counts the device's time, not that of queueing its work
            latest[(0,) * latest.dim()].item()
        if time.monotonic() < self._turn_ends:
            return
        self._is_resting.set()
        self.is_prepared = True
        if (seconds := self._turns.get()) is None:
            raise Cancelled("no request needs the image")
        self._turn_ends = time.monotonic() + seconds
