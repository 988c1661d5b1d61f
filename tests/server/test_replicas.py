"""Two replicas behind Triton. The step trace shows which one did the work."""

import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest

from nereid_client import Client, InvalidRequest, Unavailable
from support.models import PASSAGE
from support.server import NEREID, Server, is_alive, serving, wait_until

pytestmark = pytest.mark.alone

FOREVER = {"ignore_eos": True}
SHORT = {"max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("replicas") / "steps.jsonl"


@pytest.fixture(scope="module")
def server(trace, long_tiny):
    flags = ["--replicas=2", "--kv-cache-tokens=65536", "--stall-seconds=3", "--drain-seconds=1"]
    with serving(trace.parent, long_tiny, *flags, f"--step-trace={trace}") as started:
        yield started


@contextmanager
def workers(trace):
    """Gives a set, which at the end has the replicas that computed a prompt meanwhile."""
    start, found = trace.read_bytes().rfind(b"\n") + 1, set()
    yield found
    steps = map(json.loads, trace.read_bytes()[start:].split(b"\n")[:-1])
    found.update(step["replica"] for step in steps if "prefill" in step["phase"])


def replica_of(trace, action):
    with workers(trace) as found:
        result = action()
    (replica,) = found
    return replica, result


def begin(stream):
    next(stream)
    return stream


def engine_of(server, replica):
    (engine,) = [each for each in server.engines() if each.cmdline()[-1] == str(replica)]
    return engine


def wait_for_both(server):
    wait_until(lambda: server.metric("kv_pages") == 2 * 65536 / 16, 90)


def test_load_is_spread_and_metrics_are_summed(server, client, trace):
    wait_for_both(server)
    before = server.metric("generated_tokens_total")
    with workers(trace) as found:
        replies = client.generate_many(["the sea"] * 8, max_tokens=50, ignore_eos=True)
    assert found == {0, 1}
    assert [reply.token_ids for reply in replies] == [replies[0].token_ids] * 8
    wait_until(lambda: server.metric("generated_tokens_total") - before == 8 * 50, 5)


def test_new_requests_avoid_a_busy_replica_until_its_request_is_cancelled(server, client, trace):
    busy, stream = replica_of(trace, lambda: begin(client.stream("a", **FOREVER)))
    for prompt in "bcd":
        assert replica_of(trace, lambda p=prompt: client.generate(p, **SHORT))[0] != busy
    wait_until(lambda: server.metric("kv_pages_used") > 1)
    stream.close()
    wait_until(lambda: not server.metric("kv_pages_used"), 3)
    assert replica_of(trace, lambda: client.generate("e", **SHORT))[0] == busy


def test_a_conversation_stays_on_its_replica(client, trace):
    # Too short to be routed by prefix, and in an order that taking turns would not give.
    with client.conversation() as one, client.conversation() as other:
        homes = [
            replica_of(trace, lambda talk=talk: talk.generate("so", **SHORT))[0]
            for talk in (one, other, other, one, one, other)
        ]
    assert homes in ([0, 1, 1, 0, 0, 1], [1, 0, 0, 1, 1, 0])


def test_a_prompt_goes_where_its_prefix_is_cached(client):
    for document in (PASSAGE, PASSAGE[::-1]):
        replies = [client.generate(document + question, **SHORT) for question in "abc"]
        assert [reply.cached_tokens > 256 for reply in replies] == [False, True, True]


def test_a_request_goes_where_others_would_give_way_to_it(server, client, trace):
    wait_for_both(server)
    unimportant = {"priority": 5} | FOREVER
    yielding, first = replica_of(trace, lambda: begin(client.stream("a", **unimportant)))
    with closing(first), closing(begin(client.stream("b", **FOREVER))):
        for prompt in "cd":
            assert replica_of(trace, lambda p=prompt: client.generate(p, **SHORT))[0] == yielding


def test_a_replicas_refusal_reaches_the_client(client):
    with pytest.raises(InvalidRequest, match="end_id"):
        client.generate("a", end_id=9999)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
def test_a_lost_replica_fails_only_its_own_requests(server, client, trace, fault):
    restarts = server.metric("replica_restarts_total")
    with client.conversation() as talk:
        home, _ = replica_of(trace, lambda: talk.generate("one", **SHORT))
        victim, survivor = engine_of(server, home), engine_of(server, 1 - home)
        victim.send_signal(signal.SIGSTOP)
        # More than the socket holds, so that the send to the stopped replica blocks.
        doomed = talk.stream("b" * 300_000, **FOREVER)
        with ThreadPoolExecutor(1) as pool:
            failure = pool.submit(list, doomed)
            time.sleep(1)
            # When it stalls nothing else runs, so the models must not take the router for stalled.
            if fault == signal.SIGKILL:
                other = begin(client.stream("a", timeout=20, **FOREVER))
                assert not failure.done()
                victim.kill()
            with pytest.raises(Unavailable, match=f"replica {home} died"):
                failure.result(20)
        if fault == signal.SIGKILL:
            made = server.metric("generated_tokens_total")
            wait_until(lambda: server.metric("generated_tokens_total") > made + 100)
            next(other)
            other.close()
        assert replica_of(trace, lambda: talk.generate("two", **SHORT))[0] != home
    wait_until(lambda: not is_alive(victim))
    wait_until(lambda: server.metric("kv_pages") == 65536 / 16)
    wait_for_both(server)
    server.wait_until_idle()
    assert is_alive(survivor)
    assert server.metric("replica_restarts_total") == restarts + 1
    assert server.metric("engine_restarts_total") == 0
    assert replica_of(trace, lambda: client.generate("a", **SHORT))[0] == home


def test_replicas_die_with_their_router_and_all_come_back(server, client):
    def answers():
        with suppress(Unavailable):
            return client.generate("a", **SHORT)

    engines, (router,) = server.engines(), server.processes("serving.router")
    engines[0].send_signal(signal.SIGSTOP)
    router.kill()
    wait_until(lambda: not any(map(is_alive, engines)), 5)
    wait_until(answers, 90)
    assert len(server.engines()) == 2


def test_ctrl_c_drains_and_leaves_nothing_behind(server):
    with Client(server.url) as client:
        endless = begin(client.stream("a", **FOREVER))
        short = client.stream("b", max_tokens=300, ignore_eos=True)
        count = len(next(short).token_ids)
        os.killpg(server.process.pid, signal.SIGINT)
        assert count + sum(len(part.token_ids) for part in short) == 300
        with pytest.raises(Unavailable, match="shut down before the reply"):
            list(endless)
    assert server.process.wait(60) == 0
    assert server.processes() == []
    assert "Traceback" not in server.log


def test_a_replica_that_cannot_load_is_one_error(tmp_path):
    failed = Server(tmp_path, [NEREID, "serve", "--model=/no/such/model", "--replicas=2"], {})
    try:
        assert failed.process.wait(90) != 0
        wait_until(lambda: not failed.processes())
    finally:
        failed.stop()
    _, line = failed.log.splitlines()
    assert re.search(r"replica [01]: cannot load model '/no/such/model'", line)
