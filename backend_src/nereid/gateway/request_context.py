"""Reads one HTTP request's body, and sends its response whole or as server-sent events."""

import asyncio
import re
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.types import Send

from nereid.gateway.api_error import ApiError
from nereid.gateway.bodies import parse_json, parse_json_with_files
from nereid.gateway.model import ServedModel
from nereid.settings import Settings
from nereid_client import NereidError

# A caller's request id goes into logs and a header, so one of any other form is replaced.
REQUEST_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
FAILURE_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
KEEPALIVE = b": keep-alive\n\n"
PIECE_BYTES = 1 << 20  # a larger body is written in pieces, or each layer would copy it whole
# JSON may hold these as they are, but clients that split with `str.splitlines` would cut there.
LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}

# Each item is a list of events, which share a write. Bytes are sent as they are.
Events = AsyncGenerator[list[Any], None]


class RawResponse(NamedTuple):
    """A response that is not JSON."""

    body: bytes
    content_type: str


def request_id_of(request: Request) -> str:
    given = request.headers.get("x-request-id", "")
    return given if REQUEST_ID.fullmatch(given) else uuid.uuid4().hex


class RequestContext:
    """One HTTP request as a handler sees it, and the means to send its response."""

    def __init__(self, request: Request, send: Send, settings: Settings) -> None:
        self.request, self._send, self.settings = request, send, settings
        self.model: ServedModel = request.state.model
        self.id = request_id_of(request)
        self.arrived = time.monotonic()
        self.lora_name: str | None = None  # if the request chose an adapter
        self.context_length = 0  # the model's, for the error of a prompt that is too long
        self.body: Any = None
        self.body_bytes = 0
        self.field_names: dict[str, str] = {}  # the request's names for tensors, in errors
        self._is_streaming = self._names_events = False
        self._failure_events: Callable[[Any], list[Any]] = lambda body: [body]
        self._last_write = self.arrived

    @property
    def common_options(self) -> dict[str, Any]:
        """The request id, the adapter and `traceparent`, as Triton's options.

        A malformed trace header is dropped, as its standard asks.
        """
        parent = self.request.headers.get("traceparent", "")
        return {
            "request_id": self.id,
            "lora_name": self.lora_name,
            "traceparent": parent if TRACEPARENT.fullmatch(parent) else None,
        }

    def name_events(self, on_failure: Callable[[Any], list[Any]] | None = None) -> None:
        """Sends each event under its `type`. `on_failure` turns an error's body into events."""
        self._names_events, self._failure_events = True, on_failure or self._failure_events

    def reserve(self, size: int) -> None:
        """Counts bytes against the budget that all open requests share, until this one ends."""
        self.request.state.bodies.take(size)
        self.body_bytes += size

    async def read(self, limit: int, seconds: float) -> None:
        """Reads and parses the body. Only the base64 of images may take it past `limit` bytes."""
        declared = int(self.request.headers.get("content-length", 0))
        most = limit + (0 if 0 < declared <= limit else await self._room_for_images())
        too_large = ApiError(f"the body is over the limit of {most} bytes", 413, "body_too_large")
        if declared > most:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(seconds):
                async for chunk in self.request.stream():
                    if len(body) + len(chunk) > most:
                        raise too_large
                    self.reserve(len(chunk))
                    body += chunk
        except TimeoutError:
            raise ApiError(
                f"the body did not arrive within {seconds:g} s", 408, "timeout"
            ) from None
        if len(body) <= limit:
            self.body = parse_json(bytes(body))
        else:
            self.body = await asyncio.to_thread(parse_json_with_files, bytes(body), limit)

    async def _room_for_images(self) -> int:
        with suppress(NereidError):
            return (await self.model.card()).max_image_bytes * 4 // 3
        return 0

    async def until_client_leaves(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass

    async def answer(self, value: Any, status: int = 200) -> None:
        if not isinstance(value, RawResponse):
            value = RawResponse(msgspec.json.encode(value), "application/json")
        body, content_type = value
        headers = {"x-request-id": self.id} | FAILURE_HEADERS.get(status, {})
        headers |= {"content-type": content_type, "content-length": str(len(body))}
        raw = [(name.encode(), text.encode()) for name, text in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})
        for at in range(0, len(body), PIECE_BYTES):
            piece, has_more = body[at : at + PIECE_BYTES], at + PIECE_BYTES < len(body)
            await self._send({"type": "http.response.body", "body": piece, "more_body": has_more})

    async def stream(self, source: Events) -> None:
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            async with aclosing(source):
                async for events in source:
                    await self._write(events, is_last=False)
        finally:
            keeping_alive.cancel()
        await self._write([], is_last=True)

    async def fail(self, status: int, value: Any) -> None:
        if self._is_streaming:
            await self._write(self._failure_events(value), is_last=True)
        else:
            await self.answer(value, status)

    async def _write(self, events: list[Any], is_last: bool) -> None:
        lines = [x if isinstance(x, bytes) else msgspec.json.encode(x) for x in events]
        lines = [b"data: %b\n\n" % line for line in lines]
        if self._names_events:
            names = (b"event: %b\n" % event["type"].encode() for event in events)
            lines = [name + line for name, line in zip(names, lines, strict=True)]
        body = b"".join(lines)
        if not body.isascii():
            for line_break, escaped in LINE_BREAKS.items():
                body = body.replace(line_break, escaped)
        await self._send_in_stream(body, is_last)

    async def _keep_alive(self) -> None:
        """Writes a comment whenever the stream has long been silent, or proxies would drop it."""
        while True:
            due = self._last_write + self.settings.keepalive_seconds - time.monotonic()
            await (asyncio.sleep(due) if due > 0 else self._send_in_stream(KEEPALIVE, False))

    async def _send_in_stream(self, body: bytes, is_last: bool) -> None:
        self._last_write = time.monotonic()
        # Headers wait for the first write, so that a refusal can still set the status.
        if not self._is_streaming:
            headers = [*STREAM_HEADERS, (b"x-request-id", self.id.encode())]
            self._is_streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
