"""The gateway's end of a feed, which `nereid/feed_protocol.py` describes."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

import msgspec

from nereid.feed_protocol import FeedParameters, FeedPart, Outputs
from nereid.gateway.inboxes import Inbox, StreamEnd, UnreadParts
from nereid_client import Completion, NereidError, Unavailable, wire
from nereid_client.calls import generator_request, key_of

_MESSAGE = msgspec.msgpack.Decoder(list[FeedPart])
_OUTPUTS = msgspec.msgpack.Decoder(Outputs)
# A reply's last part is sent before its call ends, so it is lost if it takes longer than this.
# The feed's own end would not show that, since other replies may keep it open for ever.
LAST_PART_SECONDS = 30
RENEWAL_BYTES = 1 << 20  # of Triton's memory that a feed may hold
RESPONSE_BYTES = 1 << 10  # what Triton holds for a response, beside its message

Call = Callable[[Any], AsyncGenerator[Any, None]]  # from a request to Triton's responses


class FeedReader:
    def __init__(self, call: Call, cancel: Callable[[str], object], unread: UnreadParts) -> None:
        self._call, self._cancel, self._unread = call, cancel, unread
        self._inboxes: dict[str, Inbox] = {}
        opening, self._renewal = generator_request(), generator_request()
        self._key = key_of(opening)
        self._renewal.CopyFrom(opening)
        _add_parameters(opening, FeedParameters(open_feed=True))
        _add_parameters(self._renewal, FeedParameters(renew_feed=True))
        self._reading = asyncio.create_task(self._read(opening))  # the feed's latest call

    @property
    def is_open(self) -> bool:
        return not self._reading.done()

    async def reply(self, request: Any, send: Call) -> AsyncGenerator[Completion, None]:
        """Sends the request by `send`, and gives its reply's parts, whichever way they come."""
        key, ended, received = key_of(request), set[StreamEnd](), 0
        inbox = self._inboxes[key] = Inbox()
        self._unread.admit(inbox)
        _add_parameters(request, FeedParameters(feed=self._key))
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

    async def _read(self, request: Any, earlier: asyncio.Task[None] | None = None) -> None:
        """Reads one of the feed's calls. Its messages follow all those of the `earlier` one."""
        this, held = asyncio.current_task(), 0
        try:
            with suppress(NereidError):  # each request then hears of the cause from its own call
                async for response in self._call(request):
                    if earlier and not earlier.done():
                        await asyncio.wait([earlier])
                    for message in response.infer_response.raw_output_contents:
                        self._deliver(_MESSAGE.decode(message))
                        held += RESPONSE_BYTES + len(message)
                    if held > RENEWAL_BYTES and self._reading is this:
                        held = 0
                        self._reading = asyncio.create_task(self._read(self._renewal, this))
            if earlier and not earlier.done():  # the renewal failed, so that call goes on
                self._reading = earlier
        finally:
            if self._reading is this:
                for inbox in self._inboxes.values():
                    inbox.put_nowait(StreamEnd.FEED)

    def _deliver(self, parts: list[FeedPart]) -> None:
        for part in parts:
            inbox = self._inboxes.get(part.key)
            if not ((inbox and self._unread.put(inbox, part)) or part.is_last):
                # Its reader is too slow, or it left and the cancellation has not come through.
                self._cancel(part.key)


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
        kind = "string_param" if isinstance(value, str) else "bool_param"
        setattr(request.parameters[name], kind, value)
