"""The blocking client's gRPC calls, which are given up as `calls.py` describes."""

import queue
import sys
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import grpc

from nereid_client import calls
from nereid_client.errors import Unavailable, from_rpc


class Group:
    """Calls that are given up together. None starts in it after that."""

    is_given_up = False


class Call:
    """A thread reads it, because gRPC cannot resume a read that a timeout or Ctrl-C has left."""

    def __init__(self, rpc: Any, key: str) -> None:
        self.rpc, self.key = rpc, key
        self._is_wanted = True
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._taken: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.reader = threading.Thread(target=self._read, daemon=True)

    def take(self, deadline: calls.Deadline) -> Any:
        """The next response, an error, or None at the end."""
        while True:
            with suppress(queue.Empty):
                item = self._inbox.get(timeout=deadline.seconds_left())
                self._taken.put(None)
                return item

    def discard_the_rest(self) -> None:
        self._is_wanted = False
        self._inbox.put(Unavailable(calls.CLOSED))
        self._taken.put(None)

    def _read(self) -> None:
        try:
            for response in self.rpc:
                if self._is_wanted:
                    self._inbox.put(response)
                    self._taken.get()
        except (grpc.RpcError, ValueError) as error:  # the second if the channel has been closed
            self._inbox.put(error)
        self._inbox.put(None)


class BlockingCalls:
    def __init__(self, channel: Any, url: str, headers: tuple[tuple[str, str], ...]) -> None:
        self._methods, self._url, self._headers = calls.infer_methods(channel), url, headers
        self._wanted: dict[Call, Group | None] = {}
        self._is_closed = False
        self._ending: dict[Call, threading.Thread] = {}
        self._lock = threading.RLock()  # the garbage collector may give a call up at any time

    def responses(
        self, method: str, request: Any, timeout: float | None, group: Group | None = None
    ) -> Generator[Any, None, None]:
        """Closing this gives the request up, and so does `give_up_group`."""
        self._require_open(group)
        key, deadline = calls.key_of(request), calls.Deadline(timeout)
        call = Call(self._methods[method](request, deadline.grpc_timeout, self._headers), key)
        call.reader.start()
        self._wanted[call] = group
        try:
            self._require_open(group)  # another thread's sweep may just have missed this call
            while (item := call.take(deadline)) is not None:
                if isinstance(item, grpc.RpcError):
                    raise from_rpc(item, self._url)
                if isinstance(item, Exception):
                    raise item
                deadline.note(item)
                yield item
        finally:
            self._give_up(call)

    def give_up_group(self, group: Group) -> None:
        group.is_given_up = True
        for call, its_group in self._wanted.copy().items():
            if its_group is group:
                self._give_up(call)

    def close(self) -> None:
        """Gives up all calls, and waits a little for them to end."""
        self._is_closed = True
        for call in self._wanted.copy():
            self._give_up(call)
        end = time.monotonic() + calls.END_SECONDS
        for thread in self._ending.copy().values():
            thread.join(max(0, end - time.monotonic()))

    def _require_open(self, group: Group | None) -> None:
        if self._is_closed or (group and group.is_given_up):
            raise ValueError(calls.CLOSED)  # as gRPC does, and no caller tries again

    def _give_up(self, call: Call) -> None:
        # No thread can start while Python exits, and the connection is about to close.
        if self._wanted.pop(call, call) is call or sys.is_finalizing():
            return
        call.discard_the_rest()
        if not call.rpc.done():
            thread = threading.Thread(target=self._cancel, args=[call], daemon=True)
            with self._lock:
                thread.start()
                self._ending[call] = thread

    def _cancel(self, call: Call) -> None:
        request = calls.cancel_request([call.key])
        with suppress(grpc.RpcError, ValueError):
            if not list(self._methods[calls.STREAM](request, calls.ASK_SECONDS, self._headers)):
                call.reader.join(calls.END_SECONDS)
        call.rpc.cancel()
        with self._lock:
            del self._ending[call]
