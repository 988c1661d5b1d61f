"""How both clients time out, give a request up and close, mostly before a silent server."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from nereid.backend.cancel_keys import MAX_KEYS
from nereid_client import AsyncClient, Client, DeadlineExceeded, calls, wire
from support.server import wait_until


class Silent(service_pb2_grpc.GRPCInferenceServiceServicer):
    """Never answers a request, as when a router has sent its cancellation to another server."""

    def __init__(self):
        self.refusal = ""
        self.keys, self.cancellations, self.ended = [], [], []

    def ModelStreamInfer(self, requests, context):
        parameters = next(requests).parameters
        if "nereid_cancel" in parameters:
            self.cancellations.append(parameters["nereid_cancel"].string_param.split())
            if self.refusal:
                yield service_pb2.ModelStreamInferResponse(error_message=self.refusal)
            return
        context.add_callback((ended := threading.Event()).set)
        self.keys.append(key := parameters["nereid_key"].string_param)
        if ended.wait(60):
            self.ended.append(key)


@pytest.fixture
def silent():
    server, silent = grpc.server(ThreadPoolExecutor(32)), Silent()
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(silent, server)
    silent.url = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield silent
    server.stop(0).wait(60)


def time_out_blocking(silent):
    with Client(silent.url) as client:
        with pytest.raises(DeadlineExceeded):
            client.generate("a", timeout=0.5)
        wait_until(lambda: silent.ended, 10)


def time_out_under_asyncio(silent):
    async def run():
        async with AsyncClient(silent.url) as client:
            with pytest.raises(DeadlineExceeded):
                await client.generate("a", timeout=0.5)
            await asyncio.to_thread(wait_until, lambda: silent.ended, 10)

    asyncio.run(run())


@pytest.mark.parametrize("time_out", [time_out_blocking, time_out_under_asyncio])
@pytest.mark.parametrize(("refusal", "seconds"), [("", 0.1), ("[invalid_request] no ids", 60)])
def test_the_call_is_cancelled_if_its_key_does_not_end_it(
    silent, monkeypatch, time_out, refusal, seconds
):
    silent.refusal = refusal
    monkeypatch.setattr(calls, "END_SECONDS", seconds)
    monkeypatch.setattr(calls, "OVERTIME_SECONDS", 60)
    time_out(silent)
    assert silent.cancellations == [silent.keys] == [silent.ended]


def test_requests_that_are_given_up_together_share_one_cancellation(silent, monkeypatch):
    monkeypatch.setattr(calls, "END_SECONDS", 0.5)

    async def run():
        async with AsyncClient(silent.url) as client:
            asking = asyncio.create_task(client.generate_many(["a"] * 20))
            await asyncio.to_thread(wait_until, lambda: len(silent.keys) == 20)
            asking.cancel()
            await asyncio.to_thread(wait_until, lambda: len(silent.ended) == 20)

    asyncio.run(run())
    assert [set(keys) for keys in silent.cancellations] == [set(silent.keys)]
    assert len(set(silent.keys)) == 20


def test_a_cancellation_holds_no_more_keys_than_the_server_takes(silent):
    async def run():
        async with AsyncClient(silent.url) as client:
            keys = map(str, [0] * 9 + [*range(MAX_KEYS + 1)])
            assert all(await asyncio.gather(*map(client._calls.send_cancellation, keys)))

    asyncio.run(run())
    assert [len(keys) for keys in silent.cancellations] == [MAX_KEYS, 1]


def test_cancellations_go_on_after_their_task_was_cancelled(silent):
    async def run():
        async with AsyncClient(silent.url) as client:
            (first := client._calls.send_cancellation("first")).cancel()
            await asyncio.wait([first])
            assert await client._calls.send_cancellation("second")

    asyncio.run(run())
    assert silent.cancellations == [["second"]]


def test_no_request_starts_while_the_blocking_client_closes(silent):
    with ThreadPoolExecutor() as pool, Client(silent.url) as client:
        asking = pool.submit(client.generate_many, ["a"] * 9, concurrency=2)
        wait_until(lambda: len(silent.keys) == 2)
    assert "closed" in str(asking.exception())
    assert len(silent.keys) == 2


def test_no_request_starts_while_the_asyncio_client_closes(silent):
    async def run():
        async with AsyncClient(silent.url) as client:
            asking = asyncio.create_task(client.generate_many(["a"] * 9, concurrency=2))
            await asyncio.to_thread(wait_until, lambda: len(silent.keys) == 2)
        with pytest.raises(grpc.aio.UsageError, match="closed"):
            await asking

    asyncio.run(run())
    assert len(silent.keys) == 2


def test_an_interrupt_also_stops_a_request_that_is_just_starting(silent, monkeypatch):
    interrupted, make_request, threads = threading.Event(), wire.make_request, []

    def interrupt_or_dawdle(prompt, *rest):
        if prompt == "interrupts":
            wait_until(lambda: threads)
            raise KeyboardInterrupt
        threads.append(threading.current_thread())
        interrupted.wait(60)
        return make_request(prompt, *rest)

    monkeypatch.setattr(wire, "make_request", interrupt_or_dawdle)
    with Client(silent.url) as client:
        with pytest.raises(KeyboardInterrupt):
            client.generate_many(["interrupts", "dawdles"])
        interrupted.set()
        threads[0].join(10)
        assert not threads[0].is_alive()
    assert not silent.keys


def test_a_reply_that_came_in_time_may_be_used_slowly(client, server, monkeypatch):
    clock = SimpleNamespace(now=1, monotonic=lambda: clock.now)
    monkeypatch.setattr(calls, "time", clock)
    for part in client.stream("a", max_tokens=1, timeout=60):
        assert part.is_last
        clock.now += 100

    async def run():
        async with AsyncClient(server.url) as other:
            async for part in other.stream("a", max_tokens=1, timeout=60):
                assert part.is_last
                clock.now += 100

    asyncio.run(run())
    assert clock.now == 201


@pytest.mark.parametrize(
    "program",
    [
        "threading.Thread(target=Client(url).generate, args=['a'], daemon=True).start()\ninput()",
        "def replies():\n"
        "    with Client(url) as client, client.conversation() as talk:\n"
        "        threading.Thread(target=talk.generate, args=['a'], daemon=True).start()\n"
        "        yield\n"
        "next(unfinished := replies())\n"
        "input()",
        "async def main():\n"
        "    asking = asyncio.create_task(AsyncClient(url).generate('a'))\n"
        "    await asyncio.to_thread(input)\n"
        "asyncio.run(main())",
    ],
    ids=["blocking", "closed at exit", "asyncio"],
)
def test_a_program_may_end_with_a_request_open(silent, program):
    start = f"import asyncio, threading\nfrom nereid_client import *\nurl = {silent.url!r}\n"
    command = [sys.executable, "-c", start + program]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        wait_until(lambda: silent.keys)
        assert (process.communicate("\n", 60)[1], process.returncode) == ("", 0)
    finally:
        process.kill()
    wait_until(lambda: silent.ended)
