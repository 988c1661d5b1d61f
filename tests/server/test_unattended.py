"""A server with a small pool, whose log nobody reads, and whose supervisor is killed in the end."""

import fcntl
import json
import os
from contextlib import ExitStack, closing

import numpy as np
import pytest
import tritonclient.grpc as triton

from nereid_client import DeadlineExceeded, InvalidRequest
from support.server import RawStream, Server, serving, wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_tiny):
    folder = tmp_path_factory.mktemp("unattended")
    os.mkfifo(folder / "server.log")
    unread = os.open(folder / "server.log", os.O_RDONLY | os.O_NONBLOCK)
    fcntl.fcntl(unread, fcntl.F_SETPIPE_SZ, 1 << 16)
    flags = ["--kv-cache-tokens=65536", "--threads=1", "--speculation=off"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Server, "log", "it went to a pipe")
        with serving(folder, long_tiny, *flags) as started:
            yield started
    os.close(unread)


def test_nobody_is_evicted_for_a_request_that_would_still_have_to_wait(server, client):
    # They fit the pool to their ends. The newcomer would not fit beside the urgent one alone.
    long = {"ignore_eos": True, "max_tokens": 14000, "timeout": 120}
    with ExitStack() as streams:
        for prompt, priority in [([9] * 6000, -1), ("a", 0), ("b", 0), ("c", 0)]:
            stream = client.stream(prompt, priority=priority, **long)
            next(streams.enter_context(closing(stream)))
        with pytest.raises(DeadlineExceeded):
            client.generate([8] * 60000, priority=-1, deadline_ms=1000)
    server.wait_until_idle()
    assert server.metric("preemptions_total") == 0


def test_log_lines_are_dropped_and_counted_before_serving_stops(server, client):
    long_line = {"request_id": "🦑" * 128, "top_p": 7, "timeout": 60}
    for _ in range(10):
        refusals = client.generate_many(["a"] * 100, **long_line)
        assert {type(refusal) for refusal in refusals} == {InvalidRequest}
    assert client.generate("a", max_tokens=2, timeout=60).finish_reason
    wait_until(lambda: server.metric("log_lines_dropped_total"), 60)
    for _ in range(2):
        with server.http("/v1/completions", {"prompt": "a"}, server.api_port) as reply:
            assert json.load(reply)["choices"]


def test_nothing_is_left_when_the_supervisor_is_killed_with_requests_open(server):
    files = [*server.shared_memory(), server.private_folder()]
    values = {"text_input": "a", "sampling_parameters": '{"max_tokens": 9000, "ignore_eos": true}'}
    inputs = [
        triton.InferInput(name, [1], "BYTES").set_data_from_numpy(np.array([text], object))
        for name, text in values.items()
    ]
    with RawStream(server) as raw:
        for _ in range(60):
            raw.client.async_stream_infer("vllm_model", inputs)
        wait_until(lambda: server.metric("requests_running") > 1)
        server.process.kill()
        server.process.wait(30)
        wait_until(lambda: not server.processes(), 45)
    assert not any(file.exists() for file in files)
