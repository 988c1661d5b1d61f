"""Triton may crash when a gRPC call is cancelled, so our clients give requests up by key."""

import asyncio
import re
import uuid

import msgspec
import numpy as np
import pytest
from tritonclient.grpc import InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException

from nereid_client import AsyncClient, Client, DeadlineExceeded, Unavailable
from support.server import ENDLESS, RawStream, serving, wait_until

pytestmark = pytest.mark.long

CALL_CANCELLED = "Issuing cancellation for"  # in Triton's verbose log


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_tiny):
    flags = ["--stream-interval-ms=50", "--max-batch-size=2", "--", "--log-verbose=1"]
    with serving(tmp_path_factory.mktemp("keys"), long_tiny, *flags) as started:
        yield started


def cancel(server, keys):
    with RawStream(server) as raw:
        parameters = {"nereid_cancel": keys}
        raw.ask(
            "generator", {"stream": True}, parameters=parameters, enable_empty_final_response=True
        )


def leave_the_loop(server, client):
    for _ in client.stream("a", **ENDLESS):
        break


def leave_a_turn(server, client):
    with client.conversation() as conversation:
        for _ in conversation.stream("a", **ENDLESS):
            break


def time_out(server, client):
    with pytest.raises(DeadlineExceeded):
        client.generate("a", timeout=0.3, **ENDLESS)


def time_out_an_embedding(server, client):
    streams = [client.stream("a", **ENDLESS) for _ in range(2)]
    list(map(next, streams))
    with pytest.raises(DeadlineExceeded):
        client.embed(["a", "b"], timeout=0.3)
    wait_until(lambda: not server.metric("requests_waiting"))
    for stream in streams:
        stream.close()


def close_with_a_stream_open(server, client):
    with Client(server.url) as other:
        next(stream := other.stream("a", **ENDLESS))
    with pytest.raises(Unavailable, match="closed"):
        list(stream)


def give_up_under_asyncio(server, client):
    async def run():
        async with AsyncClient(server.url) as other:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(other.generate_many(["a"] * 5, **ENDLESS), 0.3)
            with pytest.raises(DeadlineExceeded):
                await other.generate("a", timeout=0.3, **ENDLESS)
            await anext(stream := other.stream("a", **ENDLESS))
        with pytest.raises(Unavailable, match="closed"):
            [part async for part in stream]

    asyncio.run(run())


def leave_the_gateway(server, client):
    for fields in ({}, {"echo": True}):  # by the feed, and by the request's own call
        body = {"prompt": "a", "stream": True} | ENDLESS | fields
        with server.http("/v1/completions", body, server.api_port) as events:
            assert events.readline().startswith(b"data:")


@pytest.mark.parametrize(
    "give_up",
    [
        leave_the_loop,
        leave_a_turn,
        time_out,
        time_out_an_embedding,
        close_with_a_stream_open,
        give_up_under_asyncio,
        leave_the_gateway,
    ],
)
def test_our_clients_stop_the_work_and_cancel_no_call(server, give_up):
    start = len(server.log)
    with Client(server.url) as client:
        give_up(server, client)
    server.wait_until_idle()
    with Client(server.url) as client:
        client.generate("a", max_tokens=1, request_id=(mark := uuid.uuid4().hex))
    wait_until(lambda: mark in server.log)
    assert CALL_CANCELLED not in server.log[start:]


def test_a_call_that_is_cancelled_ends_only_when_its_writes_have_surely_left(server):
    def seconds_of(words):
        found = re.search(rf"(\d\d):(\d\d):([\d.]+) .*{words}", server.log[start:])
        return found and sum(float(x) * 60**n for n, x in enumerate(reversed(found.groups())))

    for _ in range(3):
        start = len(server.log)
        with RawStream(server) as raw:
            raw.send("ensemble", {"text_input": "a", "stream": True} | ENDLESS)
            next(raw.responses())
        ended = wait_until(lambda: seconds_of("CANCELLATION_ISSUED, callback index.*flags 1"))
        assert (ended - seconds_of(CALL_CANCELLED)) % (24 * 3600) > 0.25


@pytest.mark.parametrize("model", ["ensemble", "conversation", "generator", "vllm_model"])
@pytest.mark.parametrize("is_early", [False, True], ids=["running", "yet to arrive"])
def test_any_client_can_cancel_by_key(server, client, model, is_early):
    key, staying = uuid.uuid4().hex, client.stream("stays", **ENDLESS)
    next(staying)
    request = {"parameters": {"nereid_key": key}}
    if is_early:
        cancel(server, f"another {key}")
    with RawStream(server) as raw:
        if model == "vllm_model":
            text = InferInput("text_input", [1], "BYTES").set_data_from_numpy(
                np.array(["a"], object)
            )
            raw.client.async_stream_infer(model, [text], parameters=request["parameters"] | ENDLESS)
        else:
            if model == "conversation":
                request |= {"sequence_id": key, "sequence_start": True, "sequence_end": True}
            prompt = {"input_ids": [5]} if model == "generator" else {"text_input": "a"}
            raw.send(model, prompt | ENDLESS, **request)
        if not is_early:
            wait_until(lambda: server.metric("requests_running") == 2)
            cancel(server, f"another {key}")
        with pytest.raises(InferenceServerException, match=r"\[cancelled\]"):
            list(raw.responses())
    wait_until(lambda: server.metric("requests_running") == 1)
    assert not next(staying).is_last
    staying.close()


@pytest.mark.parametrize("code", ["cancelled", "deadline_exceeded"])
def test_an_error_takes_its_turn_behind_an_ensembles_chunks(server, code):
    """Triton leaks a request whose error overtakes them."""
    key, chunks = uuid.uuid4().hex, []
    inputs = {"input_ids": [5], "stream": True} | ENDLESS
    inputs |= {"deadline_ms": 2000} if code == "deadline_exceeded" else {}
    with RawStream(server) as raw:
        as_a_step = [InferRequestedOutput("chunk")]
        raw.send("generator", inputs, outputs=as_a_step, parameters={"nereid_key": key})
        for response in raw.responses():
            chunks.append(msgspec.msgpack.decode(response["chunk"].tobytes()))
            if code == "cancelled" and len(chunks) == 1:
                cancel(server, key)
    _, number, is_last, payload, _, _, (found, _) = chunks[-1]
    assert (number, is_last, payload, found) == (len(chunks) - 1, True, None, code)


def test_a_prompt_that_was_given_up_is_not_tokenized(server, client):
    cancel(server, key := uuid.uuid4().hex)
    client.generate("a", max_tokens=1)  # the engine has passed the key on by now
    with RawStream(server) as raw, pytest.raises(InferenceServerException, match="cancelled"):
        raw.ask("preprocessing", {"text_input": "sea " * 9000}, parameters={"nereid_key": key})


@pytest.mark.parametrize("keys", ["k" * 65, "k " * 8193], ids=["long", "many"])
def test_keys_past_the_limits_are_refused(server, keys):
    with pytest.raises(InferenceServerException, match="nereid_cancel: expected at most 8192 keys"):
        cancel(server, keys)
    cancel(server, "k " * 8191 + "k" * 64)


def test_a_triton_whose_thread_for_streams_hangs_is_restarted(tmp_path, long_tiny):
    """A crash can leave it so, and Triton still says that it is live."""
    hangs_in_a_refusal = {"TRITONSERVER_DELAY_GRPC_RESPONSE": "600000"}
    with serving(tmp_path, long_tiny, "--stall-seconds=6", **hangs_in_a_refusal) as server:
        with RawStream(server) as raw:
            unknown = InferInput("unknown", [1], "BOOL").set_data_from_numpy(np.array([True]))
            raw.client.async_stream_infer("generator", [unknown])
            wait_until(lambda: "tritonserver has been silent" in server.log)
        wait_until(server.is_ready, 60)
