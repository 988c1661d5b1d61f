"""`generator`'s end of the gateways' feeds, which `nereid/feed_protocol.py` describes."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils

from nereid.backend.responses import FINAL, chunk_response, error_response
from nereid.backend.stub_region import LARGE_BYTES
from nereid.errors import Cancelled, NereidError, Overloaded
from nereid.feed_protocol import FeedParameters, FeedPart
from nereid.logs import as_request_error

MAX_FEEDS = 256
# Triton neither unloads a model nor exits while a request is open, so an unused feed ends.
IDLE_SECONDS = 1
_PARAMETERS = msgspec.json.Decoder(FeedParameters)
_OUTPUTS = msgspec.msgpack.Encoder(enc_hook=np.ndarray.tolist)


def feed_parameters(request: Any) -> FeedParameters:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):  # other callers may send anything
        return _PARAMETERS.decode(request.parameters())
    return FeedParameters()


class OpenFeed:
    """A gateway's open request, whose responses each carry parts of many replies."""

    def __init__(self, sender: Any) -> None:
        self.replies, self.last_used = 0, time.monotonic()
        self._sender = sender
        self._unsent: list[FeedPart] = []
        self._unsent_bytes = 0
        self._failure = ""

    @property
    def is_open(self) -> bool:
        return self._sender is not None

    def put(self, part: FeedPart) -> None:
        """Queues a part, or raises if the feed has ended. A last one is sent at once."""
        if not (self.is_open or self._failure):
            raise Cancelled("the gateway's feed has ended")
        self._unsent.append(part)
        self._unsent_bytes += len(part.outputs)
        # A request must not be counted as a success before its last part has been sent.
        if part.is_last or self._unsent_bytes > LARGE_BYTES // 2:
            self.flush()
        if self._failure:
            raise NereidError(self._failure)

    def flush(self) -> None:
        """Sends the queued parts as one message. A failure ends the feed and all its replies."""
        parts, self._unsent, self._unsent_bytes = self._unsent, [], 0
        if parts and self.is_open:
            try:
                self._sender.send(chunk_response(msgspec.msgpack.encode(parts)), 0)
            except Exception as cause:
                self._failure = str(as_request_error(cause))
                self.close()

    def close_if_unwanted(self, now: float) -> None:
        if self.replies:
            self.last_used = now
        if self.is_open and (now - self.last_used > IDLE_SECONDS or self._sender.is_cancelled()):
            self.close()

    def close(self) -> None:
        self.move_to(None)

    def move_to(self, successor: Any) -> None:
        """Ends the feed's request. Further messages go to the given sender."""
        sender, self._sender = self._sender, successor
        with suppress(pb_utils.TritonModelException):  # a send that failed has closed the sender
            sender.send(None, FINAL)


class FeedWriter:
    """One reply's use of a feed."""

    def __init__(self, feed: OpenFeed, key: str) -> None:
        self._feed, self._key = feed, key
        self._parts_sent = 0
        feed.replies += 1

    def send(self, outputs: dict[str, Any] | None, is_last: bool = False) -> None:
        """Sends one response's tensors or, given None, a heartbeat."""
        packed = b"" if outputs is None else _OUTPUTS.encode(outputs)
        self._feed.put(FeedPart(self._key, self._parts_sent, is_last, packed))
        self._parts_sent += 1

    def close(self) -> None:
        self._feed.replies -= 1
        self._feed.last_used = time.monotonic()


class Feeds:
    """The open feeds, by their cancel keys. Only the response loop's thread may use them."""

    def __init__(self) -> None:
        self._open: dict[str, OpenFeed] = {}

    def open(self, key: str, sender: Any) -> None:
        if len(self._open) < MAX_FEEDS and key not in self._open:
            self._open[key] = OpenFeed(sender)
        else:
            message = f"the feed's key is taken, or {MAX_FEEDS} are open, the limit"
            sender.send(error_response(Overloaded.code, message), FINAL)

    def renew(self, key: str, sender: Any) -> None:
        if (feed := self._open.get(key)) and feed.is_open:
            feed.move_to(sender)
        else:
            sender.send(None, FINAL)

    def writer_for(self, feed_key: str, request_key: str) -> FeedWriter | None:
        feed = self._open.get(feed_key) if feed_key else None
        return FeedWriter(feed, request_key) if feed and feed.is_open else None

    def close(self, keys: Iterable[str]) -> None:
        for key in keys:
            if (feed := self._open.get(key)) and feed.is_open:
                feed.close()

    def flush(self) -> None:
        for feed in self._open.values():
            feed.flush()

    def close_unwanted(self, now: float) -> None:
        for feed in self._open.values():
            feed.close_if_unwanted(now)
        self._open = {key: feed for key, feed in self._open.items() if feed.is_open}
