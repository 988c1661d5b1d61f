"""Gets running requests the features of their images: from a cache, or by encoding between steps.

An image is encoded only when the prefix cache lacks some of its tokens, and only for a request that
has its pages. So the features that requests hold are bounded by the KV pool.
"""

import logging
from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

from torch import Tensor

from nereid.devices import Device
from nereid.engine.budget import ALONE_SECONDS, UNNOTICED_SECONDS
from nereid.engine.images.encoding import Encoding, Undecodable
from nereid.engine.images.prompt import PlacedImage
from nereid.engine.request import Request
from nereid.engine.scheduler import Scheduler
from nereid.engine.search.branch import Branch
from nereid.errors import InvalidRequest, NereidError, Overloaded
from nereid.model.vision import VisionTower
from nereid.options import MAX_HELD_IMAGE_BYTES

log = logging.getLogger(__name__)

MAX_ENCODINGS = 4  # each holds a decoded image
PER_REQUEST = 2  # encodings at once, so that a request with many images leaves room for others

Key = tuple[bytes, str]  # an image's digest, and the request's cache salt
Waiters = list[tuple[Branch, PlacedImage]]


class ImageEncoder:
    def __init__(self, device: Device, tower: VisionTower, scheduler: Scheduler[Branch]) -> None:
        self.encoded = 0
        self._device, self._tower, self._scheduler = device, tower, scheduler
        self._encodings: dict[Key, Encoding] = {}  # oldest first
        self._abandoned: list[Encoding] = []  # decoding cannot stop, so these still take room
        self._cache: OrderedDict[Key, Tensor] = OrderedDict()
        self._cache_bytes = 0
        self._weights_version = device.settings.weights_version  # of the cached features

    def check_room(self, newcomer: Request, others: Iterable[Request]) -> None:
        held = sum(each.images.file_bytes for each in (newcomer, *others) if each.images)
        if held > max(MAX_HELD_IMAGE_BYTES, self._device.settings.max_image_bytes):
            raise Overloaded(f"requests hold {MAX_HELD_IMAGE_BYTES >> 20} MiB of images, the limit")

    def advance(self, weights_version: int, step_seconds: float) -> dict[str, NereidError]:
        """Gives one encoding a turn. Returns the requests that an image has failed, by id."""
        if weights_version != self._weights_version:
            self._cache.clear()
            self._cache_bytes, self._weights_version = 0, weights_version
        if not (wanted := self.settle()):
            return {}
        self._abandoned = [each for each in self._abandoned if each.is_alive()]
        room = MAX_ENCODINGS - len(self._abandoned)
        for key, waiters in wanted.items():
            if key not in self._encodings and len(self._encodings) < room:
                self._encodings[key] = Encoding(self._device, self._tower, waiters[0][1].file)
        if ready := [key for key, each in self._encodings.items() if each.is_prepared]:
            key = min(ready, key=lambda key: wanted[key][0][0].priority)
            # As with a prompt, running streams go at no less than half their pace, or 20 steps/s.
            beside = max(UNNOTICED_SECONDS, min(step_seconds, ALONE_SECONDS))
            self._encodings[key].take_turn(beside if self._scheduler.streams else ALONE_SECONDS)
        failures: dict[str, NereidError] = {}
        for key, encoding in list(self._encodings.items()):
            if (result := encoding.result) is not None:
                del self._encodings[key]
                failures |= self._deliver(key, result, wanted[key])
        return failures

    def settle(self) -> dict[Key, Waiters]:
        """Hands out cached features, and stops unwanted encodings. Gives what is still wanted."""
        wanted: dict[Key, Waiters] = {}
        for branch in self._scheduler.running:
            if branch.images:
                missing = (
                    image
                    for image in branch.images.unencoded(branch.computed)
                    if not self._take_cached(_key(branch, image), image)
                )
                for image in islice(missing, PER_REQUEST):
                    wanted.setdefault(_key(branch, image), []).append((branch, image))
        for key in self._encodings.keys() - wanted.keys():
            self._abandoned.append(encoding := self._encodings.pop(key))
            encoding.abandon()
        return wanted

    def _take_cached(self, key: Key, image: PlacedImage) -> bool:
        if key in self._cache:
            self._cache.move_to_end(key)
            image.features = self._cache[key]
        return key in self._cache

    def _deliver(
        self, key: Key, result: Tensor | Exception, waiters: Waiters
    ) -> dict[str, NereidError]:
        if isinstance(result, Tensor) and result.shape[1] != (tokens := waiters[0][1].tokens):
            result = NereidError(f"the vision tower made {result.shape[1]} tokens, not {tokens}")
        if isinstance(result, Exception):
            if not isinstance(result, Undecodable):
                log.error("an image could not be encoded: %r", result)
            return {branch.request_id: _failure(branch, image, result) for branch, image in waiters}
        self.encoded += 1
        for _, image in waiters:
            image.features = result
        self._cache[key] = result
        self._cache_bytes += result.nbytes
        while self._cache_bytes > self._device.settings.image_cache_bytes:
            self._cache_bytes -= self._cache.popitem(last=False)[1].nbytes
        return {}


def _key(branch: Branch, image: PlacedImage) -> Key:
    return image.file.digest, branch.request.options.cache_salt


def _failure(branch: Branch, image: PlacedImage, cause: Exception) -> NereidError:
    assert branch.images
    name = f"images[{branch.images.placed.index(image)}]"
    if isinstance(cause, Undecodable):
        return InvalidRequest(f"{name}: it cannot be decoded: {cause}")
    return NereidError(f"{name}: it could not be encoded: {cause}")
