"""A server with a small pool, a short queue and little patience."""

import time
from contextlib import ExitStack

import pytest

from nereid_client import Client, Overloaded, UnknownConversation
from support.models import PASSAGE, SMOL, greedy, user
from support.server import ENDLESS, RawStream, serving, token_ids_together, wait_until

pytestmark = pytest.mark.long

IDLE_SECONDS = 8


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--dtype=float32", "--kv-cache-tokens=256", "--max-batch-size=8", "--max-queue=24"]
    flags += [f"--conversation-idle-seconds={IDLE_SECONDS}", "--max-conversations=2"]
    with serving(tmp_path_factory.mktemp("cramped"), SMOL, *flags) as started:
        yield started


def test_greedy_tokens_equal_transformers_under_preemption(server, mixed, smol, smol_tokenizer):
    # Whether short replies collide depends on timing. Six of these cannot fit together.
    long = "Once upon a time", 80, greedy(smol, smol_tokenizer.encode("Once upon a time"), 80)
    cases = [long] * 6 + mixed[:24]
    assert token_ids_together(server.url, cases) == [ids for _, _, ids in cases]
    server.wait_until_idle()
    assert server.metric("preemptions_total")


def test_a_full_queue_refuses_and_queued_requests_can_be_cancelled(server, client):
    values = {"text_input": "Go on."} | ENDLESS
    with RawStream(server) as running:
        for _ in range(8):
            running.send("ensemble", values)
        wait_until(lambda: server.metric("requests_running") == 8)
        with RawStream(server) as queued:
            for _ in range(23):
                queued.send("ensemble", values)
            queued.send(
                "conversation", values, sequence_id=1, sequence_start=True, sequence_end=True
            )
            wait_until(lambda: server.metric("requests_waiting") >= 24)
            with pytest.raises(Overloaded, match="32 requests"):
                client.generate("One too many.")
        wait_until(
            lambda: server.metric("requests_waiting") + server.metric("requests_running") <= 8, 10
        )
        assert server.metric("requests_running")


def test_memory_pressure_costs_a_recompute_and_not_the_history(client):
    with client.conversation() as conversation:
        said = conversation.generate("My name is Ada.", max_tokens=8).text
        client.generate(PASSAGE * 3, truncate=255)
        reply = conversation.generate("What is my name?", max_tokens=8)
    transcript = [*user("My name is Ada."), {"role": "assistant", "content": said}]
    whole = client.generate(transcript + user("What is my name?"), max_tokens=8)
    assert reply.cached_tokens == 0
    assert (reply.token_ids, reply.prompt_tokens) == (whole.token_ids, whole.prompt_tokens)


def test_conversations_are_limited_and_idle_ones_are_freed(server):
    with Client(server.url) as client, ExitStack() as closing:
        first, second, third = (closing.enter_context(client.conversation()) for _ in range(3))
        started = time.monotonic()
        for conversation in (first, second):
            conversation.generate("Hello.", max_tokens=1)
        with pytest.raises(Overloaded, match="2 conversations"):
            third.generate("Hello.", max_tokens=1)
        wait_until(lambda: server.metric("conversations_open") == 2)
        wait_until(lambda: server.metric("conversations_open") == 0)
        assert time.monotonic() - started > IDLE_SECONDS
        with pytest.raises(UnknownConversation, match="idle for over 8 s"):
            first.generate("Still there?")
        assert third.generate("Hello.", max_tokens=1).finish_reason == "length"
