"""What every route does around its handler: checks the caller, reads the body, reports failure."""

import asyncio
import hashlib
import hmac
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from nereid.gateway.api_error import ApiError
from nereid.gateway.origins import check_origin, parse_origins
from nereid.gateway.request_context import RequestContext
from nereid.settings import Settings

# A handler returns a value for a JSON body, a `RawResponse`, or `Events` to stream.
Handler = Callable[[RequestContext], Awaitable[Any]]
ErrorFormatter = Callable[[ApiError], tuple[int, Any]]  # gives the status and the body


class Endpoint:
    """A route's ASGI application. Starlette's own would not cancel a handler whose client left."""

    def __init__(
        self,
        handler: Handler,
        format_error: ErrorFormatter,
        settings: Settings,
        is_probe: bool = False,
    ) -> None:
        """A health probe needs no key, and its failure is neither logged nor counted."""
        self._handler, self._format_error, self._settings = handler, format_error, settings
        self._key = None if is_probe else settings.api_key
        self._is_probe, self._origins = is_probe, parse_origins(settings.allowed_origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(Request(scope, receive), send, self._settings)
        state = context.request.state
        try:
            with suppress(ClientDisconnect):
                await self._admit(context)
                await self._serve_until_disconnect(context)
            return
        except asyncio.CancelledError:  # by uvicorn, when the time to drain is up
            failure = ApiError("the gateway is shutting down", 503, "unavailable")
        except Exception as error:
            failure = ApiError.from_exception(error, context.id)
            failure.message = failure.renamed(context.field_names)
            failure.context_length = context.context_length
            error.__traceback__ = None  # its frames refer to the error, and hold the body
        finally:
            state.bodies.give_back(context.body_bytes)
        if not self._is_probe:
            state.refusals.record(context.id, failure)
        await context.fail(*self._format_error(failure))

    async def _admit(self, context: RequestContext) -> None:
        settings = self._settings
        check_origin(context.request.scope, self._origins, has_key=bool(settings.api_key))
        if self._key:
            _check_key(context.request.headers, self._key)
        if context.request.method == "POST":
            await context.read(settings.max_body_bytes, settings.client_timeout_seconds)

    async def _serve_until_disconnect(self, context: RequestContext) -> None:
        work = asyncio.create_task(self._serve(context))
        watch = asyncio.create_task(context.until_client_leaves())
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            watch.cancel()

    async def _serve(self, context: RequestContext) -> None:
        result = await self._handler(context)
        if isinstance(result, AsyncGenerator):
            await context.stream(result)
        else:
            await context.answer(result)


def _check_key(headers: Headers, key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    bearer = given.strip() if scheme.lower() == "bearer" else ""
    # Digests are compared, so that timing reveals neither the key nor its length.
    ours, *theirs = (
        hashlib.sha256(x.encode()).digest() for x in (key, bearer, headers.get("x-api-key", ""))
    )
    if not any(hmac.compare_digest(ours, each) for each in theirs):
        message = "send the API key as `Authorization: Bearer KEY`, or as `x-api-key`"
        raise ApiError(message, 401, "invalid_api_key")
