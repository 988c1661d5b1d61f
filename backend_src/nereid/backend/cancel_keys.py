"""Cancels requests by keys that their clients chose, so that no gRPC call need be cancelled.

Triton may crash or hang if a call is cancelled just as it gets a response.
"""

from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from nereid.errors import InvalidRequest

MAX_KEY_LENGTH = 64
MAX_KEYS = 8192  # in one cancellation, and remembered


class KeyParameters(Struct, rename=lambda name: f"nereid_{name}"):
    """Parameters of a Triton request, which reach every step of an ensemble."""

    key: str = ""
    cancel: str = ""  # to `generator`: the keys of requests to end, with spaces between

    def keys_to_cancel(self) -> list[str]:
        keys = self.cancel.split(maxsplit=MAX_KEYS)
        if len(keys) > MAX_KEYS or any(len(key) > MAX_KEY_LENGTH for key in keys):
            limit = f"{MAX_KEYS} keys of up to {MAX_KEY_LENGTH} characters"
            raise InvalidRequest(f"nereid_cancel: expected at most {limit}")
        return keys


_PARAMETERS = msgspec.json.Decoder(KeyParameters)


def key_parameters(request: Any) -> KeyParameters:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):  # other callers may send anything
        return _PARAMETERS.decode(request.parameters())
    return KeyParameters()


class CancelledKeys:
    """The latest keys that were cancelled, since a cancellation may overtake its request."""

    def __init__(self) -> None:
        self._keys: OrderedDict[str, None] = OrderedDict()

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def add(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > MAX_KEYS:
            self._keys.popitem(last=False)
