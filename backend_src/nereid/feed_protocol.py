"""A feed: one stream from `generator` that carries the tokens of all of a gateway's requests.

Each response costs Triton and its stubs most of a millisecond, whatever its size. So a gateway
opens a feed, and names it in each request to `ensemble`. A step's tokens then come in one message.
Errors still come by the request's own call, and so does everything if the feed is not open.

Triton keeps the memory of every response until its request ends. So the gateway renews a feed now
and then: it opens another request with the same key, and `generator` ends the old one.
"""

from typing import Any

from msgspec import Struct


class FeedParameters(Struct, omit_defaults=True, rename=lambda name: f"nereid_{name}"):
    """Parameters of a Triton request. Unlike tensors, they need no line in a config.pbtxt."""

    open_feed: bool = False  # to `generator`: this request is a feed
    renew_feed: bool = False  # to `generator`: this request takes an open feed over
    feed: str = ""  # to `ensemble`: the cancel key of the feed that may carry this request's reply


class FeedPart(Struct, array_like=True):
    """One response of one request. A message is a list of them, packed in the tensor `chunk`."""

    key: str  # the request's cancel key
    number: int  # counted from 0 in each request, so that a gap shows
    is_last: bool
    outputs: bytes  # packed `Outputs`. Empty in a heartbeat, which only asks if anyone awaits it.


Outputs = dict[str, list[Any]]  # the response's tensors by name, as lists
