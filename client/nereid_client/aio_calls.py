"""The asyncio client's gRPC calls, which are given up as `calls.py` describes."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import grpc

from nereid_client import calls
from nereid_client.errors import Unavailable, from_rpc


class AsyncCall:
    """A task of its own reads it, because gRPC cancels a call whose reader is cancelled."""

    def __init__(self, rpc: Any, key: str) -> None:
        self.rpc, self.key = rpc, key
        self._is_wanted = True
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._taken = asyncio.Event()
        self.reader = asyncio.create_task(self._read())

    async def take(self, deadline: calls.Deadline) -> Any:
        """The next response, an error, or None at the end."""
        while True:
            limit = asyncio.timeout(deadline.seconds_left())
            with suppress(TimeoutError):
                async with limit:
                    item = await self._inbox.get()
                self._taken.set()
                return item

    def discard_the_rest(self) -> None:
        self._is_wanted = False
        self._inbox.put_nowait(Unavailable(calls.CLOSED))
        self._taken.set()

    async def _read(self) -> None:
        end: Exception | None = Unavailable(calls.CLOSED)
        try:
            async for response in self.rpc:
                if self._is_wanted:
                    self._taken.clear()
                    self._inbox.put_nowait(response)
                    await self._taken.wait()
            end = None
        except Exception as error:
            end = error
        finally:
            self.rpc.cancel()
            self._inbox.put_nowait(end)


class AsyncCalls:
    def __init__(self, channel: Any, url: str, headers: tuple[tuple[str, str], ...]) -> None:
        self._methods, self._url, self._headers = calls.infer_methods(channel), url, headers
        self._wanted: set[AsyncCall] = set()
        self._ending: set[asyncio.Task[None]] = set()
        self._unsent_keys: set[str] = set()  # those of `_sending_keys`, until it starts its call
        self._sending_keys: asyncio.Task[bool] | None = None
        self._is_closed = False

    async def responses(
        self, method: str, request: Any, timeout: float | None
    ) -> AsyncGenerator[Any, None]:
        """Closing this, or cancelling the task that reads it, gives the request up."""
        if self._is_closed:
            raise grpc.aio.UsageError(calls.CLOSED)  # as gRPC does, and no caller tries again
        key, deadline = calls.key_of(request), calls.Deadline(timeout)
        call = AsyncCall(self._start(method, request, deadline.grpc_timeout), key)
        self._wanted.add(call)
        try:
            while (item := await call.take(deadline)) is not None:
                if isinstance(item, grpc.RpcError):
                    raise from_rpc(item, self._url)
                if isinstance(item, Exception):
                    raise item
                deadline.note(item)
                yield item
        finally:
            self._give_up(call)

    def send_cancellation(self, key: str) -> asyncio.Task[bool]:
        """The task tells if the server took it. Keys that come meanwhile share the next call."""
        task = self._sending_keys
        if task and not task.done() and 0 < len(self._unsent_keys) < calls.MAX_KEYS:
            self._unsent_keys.add(key)
            return task
        self._unsent_keys = {key}
        self._sending_keys = asyncio.create_task(self._send_keys(self._unsent_keys, task))
        return self._sending_keys

    async def close(self) -> None:
        """Gives up all calls, and waits a little for them to end."""
        self._is_closed = True
        for call in self._wanted.copy():
            self._give_up(call)
        if self._ending:
            await asyncio.wait(self._ending, timeout=calls.END_SECONDS)

    def _start(self, method: str, request: Any, timeout: float | None) -> Any:
        return self._methods[method](request, timeout=timeout, metadata=self._headers)

    def _give_up(self, call: AsyncCall) -> None:
        if call not in self._wanted:
            return
        self._wanted.remove(call)
        # Only an event loop that is closing cancels a reader, and it would run no new task.
        if not (call.reader.done() or call.reader.cancelling()):
            call.discard_the_rest()
            self._ending.add(task := asyncio.create_task(self._cancel(call)))
            task.add_done_callback(self._ending.discard)

    async def _cancel(self, call: AsyncCall) -> None:
        try:
            if await self.send_cancellation(call.key):
                await asyncio.wait([call.reader], timeout=calls.END_SECONDS)
        finally:
            call.rpc.cancel()

    async def _send_keys(self, keys: set[str], earlier: asyncio.Task[bool] | None) -> bool:
        if earlier:
            await asyncio.wait([earlier])
        request = calls.cancel_request(keys)
        keys.clear()
        with suppress(grpc.RpcError, grpc.aio.UsageError):  # the second if the channel is closed
            return not [x async for x in self._start(calls.STREAM, request, calls.ASK_SECONDS)]
        return False
