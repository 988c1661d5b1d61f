"""How both clients give a request up, before a server that is not as today's."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from nereid_client import AsyncClient, Client, DeadlineExceeded, calls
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


@pytest.mark.parametrize(
    "program",
    [
        "threading.Thread(target=Client(url).generate, args=['a'], daemon=True).start()\ninput()",
        "async def main():\n"
        "    asking = asyncio.create_task(AsyncClient(url).generate('a'))\n"
        "    await asyncio.to_thread(input)\n"
        "asyncio.run(main())",
    ],
    ids=["blocking", "asyncio"],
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
