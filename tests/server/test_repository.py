"""The committed repository under a plain `tritonserver`, loaded and unloaded model by model."""

import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from nereid_client import Client, InvalidRequest, Unavailable
from support.server import ENDLESS, LOOPBACK, NEREID, ROOT, RawStream, running, wait_until

PLAIN = [NEREID, "tritonserver", "--model-repository", ROOT / "model_repository", *LOOPBACK]


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_tiny):
    command = [*PLAIN, "--model-control-mode=explicit", "--exit-timeout-secs=2"]
    variables = {"NEREID_MODEL": str(long_tiny), "NEREID_DRAIN_SECONDS": "2"}
    with running(tmp_path_factory.mktemp("plain"), command, **variables) as started:
        yield started


@pytest.fixture
def control(server):
    with triton.InferenceServerClient(server.url) as client:
        yield client


@pytest.mark.long
def test_either_ensemble_loads_alone_and_the_engine_ends_with_the_last_model(server, control):
    assert server.engines() == []
    with Client(server.url) as client:
        control.load_model("conversation", client_timeout=120)
        with client.conversation() as conversation:
            assert (
                conversation.generate("a", max_tokens=3, ignore_eos=True).finish_reason == "length"
            )
        with pytest.raises(Unavailable):
            client.generate("a")
        assert len(server.engines()) == 1
        control.unload_model("conversation", unload_dependents=True)
        wait_until(lambda: not server.engines() and not server.processes("stub"))

        control.load_model("ensemble", client_timeout=120)
        assert len(client.generate("a", max_tokens=3, ignore_eos=True).token_ids) == 3
        assert not control.is_model_ready("sequence_generator")
        assert server.metric("generated_tokens_total") >= 3


def test_reloading_under_a_running_stream_makes_no_second_engine(server, control):
    control.load_model("ensemble", client_timeout=120)
    engines, stubs = server.engines(), set(server.processes("stub"))
    with Client(server.url) as client, ThreadPoolExecutor() as pool:
        options = {"max_tokens": 12000, "ignore_eos": True}
        stream = client.stream("a", **options)
        count = len(next(stream).token_ids)
        rest = pool.submit(lambda: sum(len(part.token_ids) for part in stream))
        for model in ("generator", "postprocessing", "preprocessing"):
            config = control.get_model_config(model, as_json=True)["config"]
            config["parameters"] = {"reloaded": {"string_value": "yes"}}
            control.load_model(model, config=json.dumps(config), client_timeout=120)
            assert server.engines() == engines
        assert count + rest.result(120) == 12000
        wait_until(lambda: not stubs & set(server.processes("stub")))
        assert len(client.generate("a", max_tokens=3, ignore_eos=True).token_ids) == 3
    assert server.engines() == engines


def test_an_ensembles_time_counts_from_before_its_prompt_is_tokenized(server, control):
    control.load_model("ensemble", client_timeout=120)
    options = {"truncate": 9, "max_tokens": 1, "deadline_ms": 100000, "request_id": "huge"}
    with Client(server.url) as client:
        client.generate("a", max_tokens=1)
        began = time.monotonic()
        client.generate(" " * (1 << 20), **options)
        whole_ms = 1000 * (time.monotonic() - began)
    logged = wait_until(lambda: re.search(r'request="huge" .*queue_ms=(\d+)', server.log))
    assert int(logged[1]) > whole_ms / 10  # nearly all of it is tokenizing


def test_unloading_ends_a_stream_that_outlasts_the_drain(server, control):
    control.load_model("ensemble", client_timeout=120)
    with RawStream(server) as raw:
        raw.send("generator", {"input_ids": [5], "stream": True} | ENDLESS)
        responses = raw.responses()
        next(responses)
        control.unload_model("generator")
        with pytest.raises(InferenceServerException, match="unloaded"):
            list(responses)


@pytest.mark.long
def test_everything_ends_when_the_server_is_killed(tmp_path, long_tiny):
    prefix = f"nereid_test_{os.getpid()}_"
    command = [*PLAIN, f"--backend-config=python,shm-region-prefix-name={prefix}"]
    with running(tmp_path, command, NEREID_MODEL=str(long_tiny)) as server:
        with Client(server.url) as client, client.conversation() as conversation:
            with pytest.raises(InvalidRequest, match="live updates are off"):
                client.update_weights(".")
            with pytest.raises(InvalidRequest, match="loading adapters is off"):
                client.load_lora("a", ".")
            streams = [asked.stream("a", **ENDLESS) for asked in (client, conversation)]
            assert all(next(stream).token_ids for stream in streams)
            assert len(server.engines()) == 1
            server.process.kill()
        server.process.wait()
        wait_until(lambda: not server.processes())
    for region in Path("/dev/shm").glob(prefix + "*"):
        region.unlink()
