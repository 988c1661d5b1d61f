"""`nereid serve` while its parts die, its clients misbehave, and it is told to stop."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
from contextlib import aclosing, suppress
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from nereid_client import AsyncClient, Client, InvalidRequest, NereidError, Unavailable
from support.models import user
from support.server import ENDLESS, RawStream, is_alive, serving, wait_until

pytestmark = pytest.mark.long

FOREVER = {"ignore_eos": True}
INDEX = "/v2/repository/index"
HANGS = (
    "{% if messages[0].content == 'hang' %}{% for a in range(99999) %}{% for b in range(99999) %}"
    "{% endfor %}{% endfor %}{% endif %}"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_tiny):
    flags = ["--stall-seconds=8", "--drain-seconds=4", "--ask=hello"]
    folder = tmp_path_factory.mktemp("faults")
    template = shutil.copytree(long_tiny, folder / "model") / "chat_template.jinja"
    template.write_text(HANGS + template.read_text())
    with serving(folder, folder / "model", *flags) as started:
        wait_until(lambda: "Still serving" in started.log)
        yield started


def answers(client):
    with suppress(Unavailable):
        return client.generate("the sea", max_tokens=9, timeout=30).token_ids
    return None


def health(server):
    """What Triton's HTTP, its gRPC and the gateway say: one value if they agree."""
    gateway = False
    with suppress(OSError), urlopen(f"{server.api_url}/health", timeout=2):
        gateway = True
    with Client(server.url) as client:
        return {server.is_ready(), client.is_ready(), gateway}


def await_health(server, is_ready, seconds=120):
    wait_until(lambda: health(server) == {is_ready}, seconds)


def test_the_log_says_which_kernels_run(server):
    assert " kernels, " in server.log


def test_a_template_that_rewrites_earlier_turns_is_followed(client):
    with client.conversation() as conversation:
        said = conversation.generate("one", max_tokens=20, ignore_eos=True).text
        reply = conversation.generate("two", max_tokens=9)
    whole = client.generate(
        [*user("one"), {"role": "assistant", "content": said}, *user("two")], max_tokens=9
    )
    assert len(said) > 6
    assert (reply.token_ids, reply.prompt_tokens) == (whole.token_ids, whole.prompt_tokens)


def test_a_stalled_reader_holds_up_nobody_and_loses_nothing(server, client):
    options = {"max_tokens": 3000, "ignore_eos": True}
    with Client(server.url) as slow:
        stalled = slow.stream("the sea", **options)
        text = next(stalled).text
        others = client.generate_many(["the sea"] * 7, **options)
        text += "".join(part.text for part in stalled)
    assert [reply.text for reply in others] == [text] * 7


def test_cancellation_reaches_the_back_of_a_long_queue(server):
    with RawStream(server) as staying:
        for _ in range(140):
            staying.send("ensemble", {"text_input": "a"} | FOREVER)
        wait_until(lambda: server.metric("requests_waiting") == 140 - 64)
        with RawStream(server) as leaving:
            for _ in range(200):
                leaving.send("ensemble", {"text_input": "a"} | FOREVER)
            wait_until(lambda: server.metric("requests_waiting") == 340 - 64)
        wait_until(lambda: server.metric("requests_waiting") == 140 - 64, 10)
    server.wait_until_idle()


def test_a_storm_of_cancellations_piles_up_no_chunks_and_refusals_leak_nothing(server):
    async def leave(client):
        async with aclosing(client.stream("a", **ENDLESS)) as parts:
            await anext(parts)

    async def be_refused(client):
        with pytest.raises(InvalidRequest):
            await client.generate("a", top_k=-1)

    async def storm(request, rounds):
        async def repeat():
            for _ in range(rounds):
                await request(client)

        async with AsyncClient(server.url) as client:
            await asyncio.gather(*(repeat() for _ in range(32)))

    (triton,), sizes = server.processes("bin/tritonserver"), []
    for _ in range(2):
        asyncio.run(storm(be_refused, 40))
        sizes.append(triton.memory_info().rss)
    assert sizes[1] - sizes[0] < 5 << 20  # a leak would be 14 MB

    before = server.metric("generated_tokens_total")
    asyncio.run(storm(leave, 40))
    server.wait_until_idle()
    assert server.metric("generated_tokens_total") - before < 400 * 32 * 40


def test_memory_levels_off_under_good_bad_and_cancelled_requests(server, client):
    def traffic(rounds):
        for index in range(rounds):
            replies = client.generate_many([f"{index} a{i}" for i in range(20)], max_tokens=4)
            assert not any(isinstance(reply, NereidError) for reply in replies)
            assert all(
                isinstance(r, InvalidRequest) for r in client.generate_many([*"abcde"], top_p=2)
            )
            with client.conversation() as conversation:
                conversation.generate("a", max_tokens=2)
            for _ in client.stream("a", **ENDLESS):
                break
        server.wait_until_idle()
        resident = sum(p.memory_info().rss for p in server.processes() if p not in server.engines())
        return resident, sum(region.stat().st_size for region in server.shared_memory())

    warm, later = traffic(25), traffic(60)
    assert later[0] - warm[0] < 12 << 20
    assert later[1] - warm[1] < 2 << 20


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
def test_the_engine_comes_back_and_conversations_survive(server, client, fault):
    expected = answers(client)
    with client.conversation() as conversation:
        first = conversation.generate("one", max_tokens=3)
        streams = [client.stream("a", **FOREVER), conversation.stream("lost", **FOREVER)]
        for stream in streams:
            next(stream)
        (engine,) = server.engines()
        engine.send_signal(fault)
        for stream in streams:
            with pytest.raises(Unavailable, match="engine died"):
                list(stream)
        await_health(server, False)
        await_health(server, True)
        assert answers(client) == expected
        reply = conversation.generate("two", max_tokens=3)
    transcript = [*user("one"), {"role": "assistant", "content": first.text}, *user("two")]
    assert reply.prompt_tokens == client.generate(transcript, max_tokens=1).prompt_tokens
    assert not is_alive(engine)
    assert len(server.engines()) == 1


@pytest.mark.parametrize("part", ["engine_process", "/embedder/1/model.py", "nereid.gateway"])
def test_an_idle_server_is_not_ready_while_a_part_is_stopped(server, part):
    before, (process,) = server.processes(), server.processes(part)
    process.suspend()
    await_health(server, False, 20)
    process.resume()
    await_health(server, True, 20)
    assert server.processes() == before


def test_clients_cannot_load_or_unload_models(server):
    assert "ensemble" in {model["name"] for model in json.load(server.http(INDEX, {}))}
    for action in ("load", "unload"):
        with pytest.raises(HTTPError) as refusal:
            server.http(f"/v2/repository/models/readiness/{action}", {})
        assert b"not allowed" in refusal.value.read()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
def test_the_gateway_alone_is_restarted(server, fault):
    others, (gateway,) = server.processes("triton"), server.processes("nereid.gateway")
    gateway.send_signal(fault)
    wait_until(lambda: not is_alive(gateway))
    await_health(server, True)
    assert server.processes("triton") == others


def test_a_part_that_cannot_start_again_is_tried_ever_less_often(server):
    (gateway,) = server.processes("nereid.gateway")
    gateway.kill()
    gateway.wait(10)
    with socket.create_server(("127.0.0.1", server.api_port)):
        pattern = r"its reason is above; restarting the gateway in (\S+) s"
        wait_until(lambda: len(re.findall(pattern, server.log)) == 2, 90)
        assert not server.is_ready()
    first, second = map(float, re.findall(pattern, server.log))
    assert second == 2 * first
    await_health(server, True)


@pytest.mark.parametrize("model", ["preprocessing", "sequence_generator"])
def test_a_stub_that_hangs_in_a_request_is_restarted(server, client, model):
    (stub,) = server.processes(f"/{model}/1/model.py")
    asked = client if model == "preprocessing" else client.conversation()
    with pytest.raises(Unavailable):
        asked.generate(user("hang"), timeout=40)
    assert "not ready: process" in server.log.rpartition("nereid: ready")[2]
    await_health(server, True)
    assert not is_alive(stub)


# The soak kills both outright.
@pytest.mark.parametrize(
    "victim", ["bin/tritonserver", "/generator/1/model.py", "/postprocessing/1/model.py"]
)
def test_a_stalled_triton_or_stub_is_restarted_on_the_same_engine(server, client, victim):
    expected, engines = answers(client), server.engines()
    old, regions = server.processes("triton"), server.shared_memory()
    stream = client.stream("a", timeout=60, **FOREVER)
    next(stream)
    server.processes(victim)[0].suspend()
    with pytest.raises(Unavailable):
        list(stream)
    wait_until(lambda: not any(map(is_alive, old)))
    await_health(server, True)
    assert wait_until(lambda: answers(client)) == expected
    assert server.engines() == engines
    assert regions
    assert not any(region.exists() for region in regions)


def test_ctrl_c_drains_and_leaves_nothing_behind(server):
    regions = [*server.shared_memory(), server.private_folder()]
    body = {"prompt": "c", "stream": True, "temperature": 0, "max_tokens": 60000} | FOREVER
    with Client(server.url) as client:
        events = server.http("/v1/completions", body, server.api_port)
        client.conversation().generate("left open", max_tokens=1)
        endless = client.stream("a", **FOREVER)
        short = client.stream("b", max_tokens=300, ignore_eos=True)
        count = len(next(short).token_ids)
        next(endless)
        next(left := client.conversation().stream("d", **FOREVER))
        os.killpg(server.process.pid, signal.SIGINT)
        wait_until(lambda: "letting running requests finish" in server.log)
        left.close()  # its cancellation passes the supervisor, which must go on draining
        assert count + sum(len(part.token_ids) for part in short) == 300
        wait_until(lambda: not answers(client))
        await_health(server, False, 10)
        with pytest.raises(Unavailable, match="shut down before the reply"):
            list(endless)
        assert b"shut down before the reply" in events.read()
    assert server.process.wait(60) == 0
    assert server.processes() == []
    assert not any(region.exists() for region in regions)
    assert "Traceback" not in server.log
