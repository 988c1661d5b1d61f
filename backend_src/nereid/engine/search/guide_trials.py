"""Compiles a guide in a throwaway process first, because a compilation cannot be stopped.

A helper process holds the tokenizer and forks a child for each trial. The kernel kills a child that
outgrows its CPU time or memory. Only a guide that passes is compiled in the engine's own process.
"""

import os
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

import msgspec
import psutil
from llguidance import LLTokenizer

from nereid.engine.search.guides import allowed_tokens, compile_guide
from nereid.errors import InvalidRequest, NereidError
from nereid.processes import start_module

MAX_MEMORY_BYTES = 128 << 20
# llguidance recurses once for each rule in a chain of them, and overflows an ordinary stack.
STACK_BYTES = 256 << 20
WAIT_SECONDS = 120  # in case the helper is suspended; a trial's own limit is in CPU time
BEGUN = b"b"


class Verdict(msgspec.Struct, frozen=True):
    fault: str = ""  # why the guide is invalid
    size: int = 0  # the bytes that it takes, once compiled


class GuideTrials:
    """Any thread may use it. The helper starts at the first trial, and ends with this object."""

    def __init__(self, definition: str, vocab_size: int, eos_ids: list[int]) -> None:
        self._tokenizer = definition, vocab_size, eos_ids
        self._lock = threading.Lock()
        self._helper: socket.socket | None = None

    def run(self, kind: str, guide: str, cpu_seconds: float) -> Verdict | None:
        """Gives None if the guide outgrew the limits."""
        for _ in range(2):  # the helper may have died since the last trial
            with self._lock:
                helper = self._helper
            with suppress(OSError):
                helper = helper or self._start()
                with _hand_over(helper, (kind, guide, float(cpu_seconds))) as trial:
                    if trial.recv(1) == BEGUN:
                        verdict = trial.recv(1 << 16)
                        return msgspec.msgpack.decode(verdict, type=Verdict) if verdict else None
            with self._lock:
                if helper and helper is self._helper:
                    self._helper = None
        raise NereidError("guided_decoding_guide: the process that checks guides does not answer")

    def __del__(self) -> None:
        if self._helper:
            self._helper.close()

    def _start(self) -> socket.socket:
        with self._lock:
            if not self._helper:
                ours, theirs = socket.socketpair()
                with theirs:
                    # Only glibc's own allocator tells a guide's size, so no other is preloaded.
                    start_module(__name__, [theirs.fileno()], {"LD_PRELOAD": ""}, [theirs.fileno()])
                _hand_over(ours, self._tokenizer).close()
                self._helper = ours
            return self._helper


def _hand_over(helper: socket.socket, message: object) -> socket.socket:
    """Sends the message to the helper on a new connection, and gives that connection."""
    ours, theirs = socket.socketpair()
    ours.settimeout(WAIT_SECONDS)
    with theirs:
        socket.send_fds(helper, [b"."], [theirs.fileno()])
    ours.sendall(msgspec.msgpack.encode(message))
    ours.shutdown(socket.SHUT_WR)
    return ours


def _take_over(engine: socket.socket) -> tuple[socket.socket, Any]:
    _, descriptors, _, _ = socket.recv_fds(engine, 1, 1)
    if not descriptors:
        raise EOFError
    connection = socket.socket(fileno=descriptors[0])
    with connection.makefile("rb") as file:
        return connection, msgspec.msgpack.decode(file.read())


def _run_helper(engine: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the children
    tokenizer = LLTokenizer(*_take_over(engine)[1])
    memory = psutil.Process().memory_info().data + STACK_BYTES + MAX_MEMORY_BYTES
    while True:
        connection, (kind, guide, cpu_seconds) = _take_over(engine)
        if not os.fork():
            try:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a panic would quote the guide
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                with suppress(ValueError):  # the limit that it has inherited is lower still
                    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
                threading.stack_size(STACK_BYTES)
                trial = threading.Thread(target=_try, args=(connection, tokenizer, kind, guide))
                connection.sendall(BEGUN)
                signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
                trial.start()
                trial.join()
            finally:
                os._exit(0)
        connection.close()


def _try(connection: socket.socket, tokenizer: LLTokenizer, kind: str, guide: str) -> None:
    before = _allocated_bytes()
    try:
        allowed_tokens(matcher := compile_guide(tokenizer, kind, guide))
        verdict = Verdict(size=max(0, _allocated_bytes() - before))
        del matcher  # only now, so that it was measured
    except InvalidRequest as error:
        verdict = Verdict(fault=str(error))
    connection.sendall(msgspec.msgpack.encode(verdict))


def _allocated_bytes() -> int:
    """Unlike the process's size, this leaves out what a compilation has freed again."""
    heap = psutil.heap_info()
    return int(heap.heap_used + heap.mmap_used)


if __name__ == "__main__":
    with suppress(EOFError, OSError, msgspec.DecodeError):  # the engine has gone
        _run_helper(socket.socket(fileno=int(sys.argv[1])))
