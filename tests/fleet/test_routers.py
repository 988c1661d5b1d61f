"""Two servers behind published prefix-aware routers, all on loopback: `make fleet`."""

import json
import random
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import openai
import pytest

from support.models import save_tiny, user
from support.server import ROOT, free_ports, serving, wait_until

ROUTERS = {"vllm-router": "vllm_router", "sglang-router": "sglang_router"}
MODEL, KEY = "tiny", "fleet-key"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    save_tiny(model, max_position_embeddings=4096)
    flags = [f"--served-model-name={MODEL}", f"--api-key={KEY}", "--threads=1"]
    with ExitStack() as started:
        yield [
            started.enter_context(
                serving(tmp_path_factory.mktemp("server"), model, *flags, "--drain-seconds=120")
            )
            for _ in range(2)
        ]


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, timeout=120)


@contextmanager
def routing(name, servers, folder):
    """Gives a client of the router, which has the flags that docs/fleet.md shows."""
    port, metrics_port = free_ports(2)
    url = f"http://127.0.0.1:{port}"
    command = [ROOT / ".fleet/bin/python", "-m", f"{ROUTERS[name]}.launch_router"]
    command += ["--policy=cache_aware", "--worker-urls", *(each.api_url for each in servers)]
    command += ["--health-check-interval-secs=2", "--health-failure-threshold=1"]
    command += ["--host=127.0.0.1", f"--port={port}", "--worker-startup-check-interval=1"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"]

    def has_both():
        assert router.poll() is None, (folder / name).read_text()
        with suppress(OSError), urllib.request.urlopen(f"{url}/workers", timeout=10) as page:
            return sum(each["is_healthy"] for each in json.load(page)["workers"]) == 2
        return False

    # It inherits no proxy, exporter or token, and has no hub to ask for a tokenizer.
    variables = {"HOME": str(folder), "HF_HUB_OFFLINE": "1", "HF_ENDPOINT": url}
    with (
        (folder / name).open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=variables) as router,
    ):
        try:
            wait_until(has_both, 120)
            yield client_of(url)
        finally:
            router.kill()


def text(seed, letters=400):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=letters))


def ask(client, prompt, is_chat=False, stream=False, max_tokens=4):
    """Gives the reply's text and its usage."""
    options = {"model": MODEL, "temperature": 0, "max_tokens": max_tokens, "stream": stream}
    options |= {"extra_body": {"ignore_eos": True}}
    if stream:
        options["stream_options"] = {"include_usage": True}
    if is_chat:
        reply = client.chat.completions.create(messages=user(prompt), **options)
    else:
        reply = client.completions.create(prompt=prompt, **options)
    parts = list(reply) if stream else [reply]
    choices = [choice for part in parts for choice in part.choices]
    if is_chat:
        words = [(each.delta if stream else each.message).content or "" for each in choices]
    else:
        words = [each.text for each in choices]
    assert parts[-1].usage.completion_tokens == max_tokens
    return "".join(words), parts[-1].usage


def ended(server, outcome):
    return server.metric(f'requests_total{{outcome="{outcome}"}}')


@pytest.mark.parametrize("is_chat", [False, True], ids=["completions", "chat"])
@pytest.mark.parametrize("name", ROUTERS)
def test_requests_that_share_a_prefix_reach_one_server(servers, tmp_path, name, is_chat):
    # An odd number, so that a router that only took turns would move every prefix each round.
    prefixes = [text(f"{name} {is_chat} {number}") for number in range(7)]
    before = [ended(server, "ok") for server in servers]
    with routing(name, servers, tmp_path) as client, ThreadPoolExecutor(7) as pool:
        # At once and long, because a new prefix goes to the server with the least to do.
        list(pool.map(lambda each: ask(client, each, is_chat, max_tokens=500), prefixes))
        for turn in range(3):
            for prefix in prefixes:
                _, usage = ask(client, f"{prefix} {text(turn, 20)}", is_chat, stream=turn == 1)
                assert usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens - 48

    def answered():
        return [ended(server, "ok") - old for server, old in zip(servers, before, strict=True)]

    wait_until(lambda: sum(answered()) == 4 * len(prefixes))
    assert all(count and count % 4 == 0 for count in answered())
    if name == "vllm-router":  # the other first looks for SGLang's own routes
        assert not any(ended(server, "invalid_request") for server in servers)


def test_draining_one_server_loses_no_request(servers, tmp_path):
    """The last test here, since it stops a server. Both routers are in use as it does."""
    leaving, staying = servers
    cases = [(text(number), number % 2 == 0, number % 4 < 2, 300) for number in range(8)]
    expected = [ask(client_of(staying.api_url), *case)[0] for case in cases]
    is_over = threading.Event()

    def keep_asking(client, case, reply):
        is_last = False
        while not is_last:
            is_last = is_over.is_set()
            assert ask(client, *case)[0] == reply

    with ExitStack() as stack:
        clients = [stack.enter_context(routing(name, servers, tmp_path)) for name in ROUTERS]
        pool = stack.enter_context(ThreadPoolExecutor(len(clients) * len(cases)))
        stack.callback(is_over.set)
        askers = [
            pool.submit(keep_asking, client, case, reply)
            for client in clients
            for case, reply in zip(cases, expected, strict=True)
        ]
        wait_until(lambda: leaving.metric("requests_running") >= 2, 60)
        leaving.process.terminate()
        assert leaving.process.wait(150) == 0
    assert [asker.exception() for asker in askers] == [None] * len(askers)
    # Whether a request meets a refusal, or a health check comes first, is a matter of chance.
    assert "outcome=" in leaving.log.partition("letting running requests finish")[2]
