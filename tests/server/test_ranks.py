"""`--tensor-parallel` through Triton, on one host and on two."""

import subprocess
from contextlib import ExitStack, suppress

import pytest

from nereid import LLM
from nereid_client import Client, Unavailable
from support.ranks import two_hosts
from support.server import ENDLESS, NEREID, Server, is_alive, serving, wait_until
from support.traffic import read_trace

pytestmark = pytest.mark.long

PROMPTS = ["the sea", "a lighthouse stood on a shelf of black rock " * 9]


@pytest.fixture(scope="module")
def one_rank(long_tiny):
    return LLM(str(long_tiny), kv_cache_tokens=2048)


def test_two_ranks_give_one_ranks_tokens_and_restart_together(long_tiny, one_rank, tmp_path):
    def answers(**options):
        with suppress(Unavailable):
            return [client.generate(p, max_tokens=30, **options).token_ids for p in PROMPTS]
        return None

    def expected(**options):
        return [r.token_ids for r in one_rank.generate_many(PROMPTS, max_tokens=30, **options)]

    flags = ["--tensor-parallel=2", "--step-trace=steps.jsonl"]
    with serving(tmp_path, long_tiny, *flags) as server, Client(server.url) as client:
        for options in ({}, {"beam_width": 3}, {"speculation": "lookahead"}):
            assert answers(**options) == expected(**options)
        assert {step["rank"] for step in read_trace(tmp_path / "steps.jsonl")} == {0, 1}
        stream = client.stream("a", timeout=60, **ENDLESS)
        next(stream)
        (engine,), (follower,) = server.engines(), server.processes("ranks.follower")
        follower.kill()
        with pytest.raises(Unavailable):
            list(stream)
        assert wait_until(answers, 120) == expected()
        assert not is_alive(engine)
        server.process.terminate()
        assert server.process.wait(60) == 0
        wait_until(lambda: not server.processes(), 10)


def test_two_hosts_give_one_ranks_text_and_a_dead_rank_rejoins(long_tiny, one_rank, tmp_path):
    with two_hosts() as hosts, ExitStack() as started:
        servers = []
        for rank, on_host in enumerate(hosts):
            launch = [NEREID.with_name("torchrun"), "--nnodes=2", f"--node-rank={rank}"]
            launch += ["--master-addr=10.0.0.1", "--no-python", NEREID, "serve"]
            flags = [
                "--model",
                long_tiny,
                "--tensor-parallel=2",
                "--threads=1",
                "--drain-seconds=1",
            ]
            (folder := tmp_path / str(rank)).mkdir()
            servers.append(Server(folder, [*on_host, *launch, *flags], {}))
            started.callback(servers[-1].stop)

        def answer():
            ask = [
                NEREID,
                "generate",
                "--url",
                servers[0].url,
                "--raw",
                "--max-tokens=30",
                PROMPTS[1],
            ]
            return subprocess.run(
                [*hosts[0], *ask], capture_output=True, timeout=60
            ).stdout.decode()

        wait_until(lambda: "ready: " in servers[0].log, 200)
        expected = one_rank.generate(PROMPTS[1], max_tokens=30).text + "\n"
        assert answer() == expected
        (follower,) = servers[1].processes("ranks.follower")
        follower.kill()
        wait_until(lambda: servers[0].log.count("KV pool") == 2, 120)
        assert wait_until(lambda: answer().strip()) == expected.strip()
