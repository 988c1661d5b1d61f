"""The gateway's end of a feed, which `nereid/feed_protocol.py` describes."""

import asyncio
import itertools
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

import msgspec

from nereid.feed_protocol import FeedParameters, FeedPart, Outputs
from nereid.gateway.inboxes import Inbox, StreamEnd, UnreadParts
from nereid_client import Completion, NereidError, Unavailable, wire
from nereid_client.tensors import add_input

_MESSAGE = msgspec.msgpack.Decoder(list[FeedPart])
_OUTPUTS = msgspec.msgpack.Decoder(Outputs)
# A reply's last part is sent before its call ends, so it is lost if it takes longer than this.
# The feed's own end would not show that, since other replies may keep it open for ever.
LAST_PART_SECONDS = 30

Call = Callable[[Any], AsyncGenerator[Any, None]]  # from a request to Triton's responses


class FeedReader:
    def __init__(self, call: Call, unread: UnreadParts) -> None:
        self._unread = unread
        self._call, self._id, self._keys = call, uuid.uuid4().hex, itertools.count()
        self._inboxes: dict[int, Inbox] = {}
        self._unwanted: set[str] = set()
        self._cancelling: asyncio.Task[None] | None = None
        self._reading = asyncio.create_task(self._read())

    @property
    def is_open(self) -> bool:
        return not self._reading.done()

    def close(self) -> None:
        self._reading.cancel()

    async def reply(self, request: Any, send: Call) -> AsyncGenerator[Completion, None]:
        """Sends the request by `send`, and gives its reply's parts, whichever way they come."""
        key, ended, received = next(self._keys), set[StreamEnd](), 0
        inbox = self._inboxes[key] = Inbox()
        self._unread.admit(inbox)
        _add_parameters(request, FeedParameters(feed=self._id, feed_key=key))
        calling = asyncio.create_task(_forward(send(request), inbox))
        part: Completion | None = None
        try:
            # The call may end before the feed has brought the last part, or after.
            while not (StreamEnd.CALL in ended and part and part.is_last):
                if len(ended) == len(StreamEnd):
                    raise Unavailable("the server ended the stream before the reply")
                item = await inbox.get()
                inbox.task_done()
                if isinstance(item, FeedPart):
                    self._unread.note_read(inbox, item)
                    if item.number != received:
                        raise NereidError("a part of the reply was lost inside the server")
                    received += 1
                    if item.outputs:
                        outputs = _OUTPUTS.decode(item.outputs)
                        yield (part := wire.read_outputs(outputs, part, item.is_last))
                elif isinstance(item, Completion):
                    yield (part := item)
                elif isinstance(item, StreamEnd):
                    ended.add(item)
                else:
                    raise item
        finally:
            del self._inboxes[key]
            self._unread.discard(inbox)
            calling.cancel()

    async def _read(self) -> None:
        try:
            with suppress(NereidError):  # each request then hears of the cause from its own call
                async for response in self._ask_generator(FeedParameters(open_feed=self._id)):
                    for message in response.infer_response.raw_output_contents:
                        self._deliver(_MESSAGE.decode(message))
        finally:
            for inbox in self._inboxes.values():
                inbox.put_nowait(StreamEnd.FEED)

    def _deliver(self, parts: list[FeedPart]) -> None:
        for part in parts:
            inbox = self._inboxes.get(part.key)
            if not ((inbox and self._unread.put(inbox, part)) or part.is_last):
                self._unwanted.add(part.reply_id)
        if self._unwanted and (not self._cancelling or self._cancelling.done()):
            self._cancelling = asyncio.create_task(self._cancel_unwanted())

    async def _cancel_unwanted(self) -> None:
        """Tells `generator` which replies were cancelled, as Triton does not.

        If the call fails, each reply's next part brings it back here.
        """
        while self._unwanted:
            ids, self._unwanted = " ".join(self._unwanted), set()
            with suppress(NereidError):
                async for _ in self._ask_generator(FeedParameters(cancel=ids)):
                    pass

    def _ask_generator(self, parameters: FeedParameters) -> AsyncGenerator[Any, None]:
        request = wire.new_request("generator", {})
        add_input(request, "stream", True, "BOOL")  # Triton wants an input, even if it is not read
        _add_parameters(request, parameters)
        return self._call(request)


async def _forward(parts: AsyncGenerator[Completion, None], inbox: Inbox) -> None:
    try:
        async with aclosing(parts):
            async for part in parts:
                inbox.put_nowait(part)
                await inbox.join()  # a call, unlike the feed, can wait for its client
    except Exception as error:
        inbox.put_nowait(error)
    inbox.put_nowait(StreamEnd.CALL)
    await asyncio.sleep(LAST_PART_SECONDS)
    inbox.put_nowait(StreamEnd.FEED)


def _add_parameters(request: Any, parameters: FeedParameters) -> None:
    for name, value in msgspec.to_builtins(parameters).items():
        kind = "string_param" if isinstance(value, str) else "int64_param"
        setattr(request.parameters[name], kind, value)
