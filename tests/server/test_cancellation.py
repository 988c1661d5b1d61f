"""A client that leaves stops the work and frees its pages. Each request would take minutes."""

import uuid

import pytest

from nereid_client import DeadlineExceeded
from support.server import ENDLESS, RawStream, wait_until


def send(raw, model, values):
    sequence = {"sequence_id": uuid.uuid4().hex, "sequence_start": True, "sequence_end": True}
    raw.send(model, values, **(sequence if model == "conversation" else {}))


@pytest.mark.parametrize("model", ["ensemble", "conversation", "generator"])
@pytest.mark.parametrize("stream", [True, False])
def test_cancelling_while_decoding(server, model, stream):
    prompt = {"input_ids": [5]} if model == "generator" else {"text_input": "Go on."}
    before = server.metric("generated_tokens_total")
    with RawStream(server) as raw:
        send(raw, model, prompt | ENDLESS | {"stream": stream})
        wait_until(lambda: server.metric("generated_tokens_total") > before + 3)
        assert server.metric("kv_pages_used")
    server.wait_until_idle()


@pytest.mark.parametrize("model", ["ensemble", "conversation"])
def test_cancelling_in_prefill(server, model):
    before = server.metric("generated_tokens_total")
    with RawStream(server) as raw:
        send(raw, model, {"text_input": model + " sea" * 8000, "stream": True})
        wait_until(lambda: server.metric("requests_running"))
    server.wait_until_idle()
    assert server.metric("generated_tokens_total") == before


def test_closing_an_http_stream(server):
    body = {"text_input": "Go on.", "stream": True} | ENDLESS
    with server.http("/v2/models/ensemble/generate_stream", body) as events:
        assert events.readline().startswith(b"data:")
        wait_until(lambda: server.metric("requests_running"))
    server.wait_until_idle()


def test_leaving_the_loop(server, client):
    for _ in client.stream("Go on.", **ENDLESS):
        wait_until(lambda: server.metric("requests_running"))
        break
    server.wait_until_idle()


def test_a_deadline(server, client):
    with pytest.raises(DeadlineExceeded):
        client.generate("Go on.", timeout=1, **ENDLESS)
    server.wait_until_idle()
