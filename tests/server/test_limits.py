"""Limits, overload, priority and deadlines, on a server with two seats and two places to wait."""

import json
import re
import time
import urllib.error
from collections import Counter
from contextlib import ExitStack

import grpc
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import inspect
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from nereid.declared import fields_of
from nereid.options import Options
from nereid_client import DeadlineExceeded, InvalidRequest, Overloaded
from support.server import ENDLESS, ROOT, RawStream, serving, wait_until
from support.strategies import EMBEDDING_OPTIONS, PROMPTS, REPLY_OPTIONS

pytestmark = pytest.mark.alone

MIB = 1 << 20
LENGTHS = {x.name: n for x in fields_of(Options) if (n := getattr(x.type, "max_length", None))}
SCHEMA = {"guided_decoding_guide_type": "json_schema"}
GRAMMAR = {"guided_decoding_guide_type": "ebnf_grammar"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_tiny):
    flags = ["--max-batch-size=2", "--max-queue=2", "--max-conversations=2", "--no-gateway"]
    flags += ["--kv-cache-tokens=65536", "--context-length=32768", "--log-requests=failed"]
    with serving(tmp_path_factory.mktemp("limited"), long_tiny, *flags) as started:
        yield started


@pytest.fixture
def occupy(server, client):
    """Starts this many endless requests, which last until the test ends."""
    with RawStream(server) as stream:

        def start(count, **options):
            for _ in range(count):
                stream.send("ensemble", {"text_input": "a", "ignore_eos": True} | options)
            wait_until(lambda: server.metric("requests_waiting") == count - 2)
            wait_until(lambda: server.metric("requests_running") == 2)
            return stream

        yield start


def statuses(server, deadline_ms):
    """Of an embedding that fails, by gRPC and by HTTP."""
    inputs = [
        {"name": "text_input", "datatype": "BYTES", "shape": [1, 1]},
        {"name": "deadline_ms", "datatype": "INT32", "shape": [1, 1]},
    ]
    request = service_pb2.ModelInferRequest(model_name="embedding", inputs=inputs)
    request.inputs[0].contents.bytes_contents.append(b"a")
    request.inputs[1].contents.int_contents.append(deadline_ms)
    with grpc.insecure_channel(server.url) as channel, pytest.raises(grpc.RpcError) as by_grpc:
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request, timeout=5)
    inputs[0]["data"], inputs[1]["data"] = ["a"], [deadline_ms]
    with pytest.raises(urllib.error.HTTPError) as by_http:
        server.http("/v2/models/embedding/infer", {"inputs": inputs})
    return by_grpc.value.code(), by_http.value.code


def nested(depth):
    return '{"items": ' * (depth - 1) + "{}" + "}" * (depth - 1)


def too_long(field, length):
    if not isinstance(field.type, inspect.VarTupleType):
        return "a" * length
    return ["a" if isinstance(field.item_type, inspect.StrType) else 1] * length


TOO_LONG = [
    ({field.name: too_long(field, length)}, f"{field.name}: .*length <= {most}")
    for field in fields_of(Options)
    if (most := LENGTHS.get(field.name))
    for length in (most + 1, 100000)
]
OVERSIZED = [
    ("ensemble", {"text_input": "a" * (8 * MIB)}, "text_input: .* limit of 1048576"),
    ("ensemble", {"text_input": "a b " * (MIB // 4)}, "far more tokens than the 32768"),
    ("ensemble", {"messages": "[" * MIB}, "messages: "),
    ("ensemble", {"messages": json.dumps([{"role": "user", "content": ""}] * 8000)}, "32768"),
    ("ensemble", {"messages": json.dumps([{"role": "a", "content": ""}] * 30000)}, "limit of 8192"),
    ("conversation", {"text_input": "a" * (8 * MIB)}, "text_input: .* limit of 1048576"),
    ("embedder", {"text_input": "a" * (8 * MIB)}, "text_input: .* limit of 1048576"),
    ("generator", {"input_ids": [5] * 200000}, "200000 tokens, and the context holds 32768"),
    ("generator", {"input_ids": [5] * (MIB + 1)}, "input_ids: .* limit is 1048576"),
    *(
        ("ensemble", {"text_input": "a"} | values, message)
        for values, message in [
            ({"beam_width": 2**31 - 1}, "beam_width: .*<= 16"),
            ({"num_return_sequences": 17}, "num_return_sequences: .*<= 16"),
            ({"num_top_log_probs": 21}, "num_top_log_probs: .*<= 20"),
            ({"bad_words": ["é" * 256] * 256}, "bad_words: .* tokens, over 16"),
            ({"stop_words": ["a" * 257]}, "stop_words: .*<= 256"),
            ({"chat_template_kwargs": "[" * 2 * MIB}, "chat_template_kwargs: .* limit of 1048576"),
            (SCHEMA | {"guided_decoding_guide": nested(101)}, "101 levels .* limit of 100"),
            (SCHEMA | {"guided_decoding_guide": "[" * 65536}, "65536 levels"),
            (SCHEMA | {"guided_decoding_guide": '"' + '\\"' * 32000}, "truncated"),
            (GRAMMAR | {"guided_decoding_guide": 'a ::= "a"\n' * 257}, "257 GBNF rules"),
            *TOO_LONG,
        ]
    ),
]


def test_each_oversized_input_is_refused_within_a_second(server, occupy):
    def seconds_to_refuse(model, values, message):
        turn = {"sequence_id": 7, "sequence_start": True, "sequence_end": True}
        with RawStream(server) as raw:
            raw.send(model, values, **turn if model == "conversation" else {})
            started = time.monotonic()
            with pytest.raises(InferenceServerException, match=rf"\[invalid_request\] .*{message}"):
                list(raw.responses())
            return time.monotonic() - started

    occupy(2)
    for case in OVERSIZED:
        # Another try, for when something else had the machine.
        assert any(seconds_to_refuse(*case) < 1 for _ in range(3)), case[2]


def test_a_schema_may_be_as_deep_as_the_limit_and_brackets_in_strings_do_not_count(client):
    for guide in (nested(100), json.dumps({"enum": ['\\"' + "[" * 200]})):
        assert client.generate("a", max_tokens=2, guided_decoding_guide=guide, **SCHEMA).token_ids


def test_the_manual_states_every_declared_length():
    table = (ROOT / "docs/tensors.md").read_text()
    for name, most in LENGTHS.items():
        assert re.search(rf"^\| `{name}` \|.*\b{most} (at most|characters)", table, re.M), name


def test_one_conversation_too_many_is_refused_within_a_second(client):
    with ExitStack() as held:
        *allowed, extra = (held.enter_context(client.conversation()) for _ in range(3))
        for conversation in allowed:
            conversation.generate("hello", max_tokens=1)
        with pytest.raises(Overloaded, match="2 conversations"):
            extra.generate("hello", timeout=1)


def test_a_full_queue_refuses_at_once_as_unavailable(server, client, occupy):
    occupy(4)
    with pytest.raises(Overloaded, match="4 requests"):
        client.generate("a", timeout=1)
    assert statuses(server, deadline_ms=9999) == (grpc.StatusCode.UNAVAILABLE, 503)
    assert statuses(server, deadline_ms=0) == (grpc.StatusCode.INVALID_ARGUMENT, 400)
    for route in ("generate", "generate_stream"):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            server.http(f"/v2/models/ensemble/{route}", {"text_input": "a"})
        assert refusal.value.code == 400  # whatever the error
        assert "[overloaded]" in refusal.value.read().decode()


def test_urgent_requests_are_served_by_a_server_that_is_full(server, client, occupy):
    expected, preemptions = client.generate("b", max_tokens=9), server.metric("preemptions_total")
    unimportant = occupy(4, priority=1)
    assert client.generate("b", max_tokens=9, timeout=10).token_ids == expected.token_ids
    with pytest.raises(InferenceServerException, match=r"\[overloaded\] .* more urgent"):
        list(unimportant.responses())
    with client.conversation() as conversation:
        assert conversation.generate("hello", max_tokens=2, timeout=10).finish_reason
    assert client.embed(["a"], timeout=10)
    wait_until(lambda: server.metric("preemptions_total") > preemptions)


def test_a_deadline_ends_a_running_request_and_frees_its_pages(server, client):
    ids, started = [], time.monotonic()
    with pytest.raises(DeadlineExceeded, match="within 700 ms"):
        ids.extend(part.token_ids for part in client.stream("a", deadline_ms=700, **ENDLESS))
    assert ids
    assert 0.7 <= time.monotonic() - started < 3
    wait_until(lambda: not server.metric("kv_pages_used"), 3)


def test_a_deadline_that_passes_in_an_http_stream_is_its_last_event(server, client):
    body = {"text_input": "a", "stream": True, "deadline_ms": 700} | ENDLESS
    with server.http("/v2/models/ensemble/generate_stream", body) as events:
        first, *_, last = events.read().decode().strip().split("\n\n")
    assert "text_output" in first
    assert "[deadline_exceeded]" in last


def test_a_deadline_ends_a_wait_in_the_queue(server, client, occupy):
    occupy(2)
    with pytest.raises(DeadlineExceeded, match="within 200 ms"):
        client.generate("a", deadline_ms=200, timeout=3)
    with pytest.raises(DeadlineExceeded, match="within 200 ms"):
        client.embed(["a", "b"], deadline_ms=200, timeout=3)
    assert statuses(server, deadline_ms=50) == (grpc.StatusCode.UNAVAILABLE, 503)
    wait_until(lambda: not server.metric("requests_waiting"), 3)


def test_a_deadline_ends_a_wait_behind_a_turn_and_the_conversation_goes_on(server):
    brief = {"text_input": "next", "max_tokens": 1, "return_num_input_tokens": True}
    with RawStream(server) as first, RawStream(server) as second:
        endless = {"text_input": "a", "stream": True, "deadline_ms": 2000} | ENDLESS
        first.send("conversation", endless, sequence_id=8, sequence_start=True)
        next(responses := first.responses())
        with pytest.raises(InferenceServerException, match=r"\[deadline_exceeded\] .* 50 ms"):
            second.ask("conversation", brief | {"deadline_ms": 50}, sequence_id=8)
        wait_until(lambda: server.metric("kv_pages_used"), 1)
        with pytest.raises(InferenceServerException, match="2000 ms"):
            list(responses)
        last = second.ask("conversation", brief, sequence_id=8, sequence_end=True)
        fresh = second.ask(
            "conversation", brief, sequence_id=9, sequence_start=True, sequence_end=True
        )
    assert last[0]["num_input_tokens"] == fresh[0]["num_input_tokens"]


def test_a_salt_keeps_prefixes_apart(client):
    def cached(salt):
        with client.conversation() as conversation:
            return conversation.generate("salt " * 20, max_tokens=1, cache_salt=salt).cached_tokens

    assert [bool(cached(salt)) for salt in ("a", "b", "", "a")] == [False, False, False, True]
    client.embed(["pepper " * 20], cache_salt="a")
    replies = [client.generate("pepper " * 20, max_tokens=1, cache_salt=salt) for salt in "ba"]
    assert [bool(reply.cached_tokens) for reply in replies] == [False, True]


def test_any_request_gets_a_reply_or_a_reason_and_no_process_dies(server, client):
    def parts():  # the process that tries guides starts with the first of them
        return set(server.processes()) - set(server.processes("guide_trials"))

    processes, outcomes = parts(), Counter()

    def in_conversation(prompt, **options):
        with client.conversation() as conversation:
            conversation.generate(prompt, **options)

    calls = {
        "whole": client.generate,
        "stream": lambda prompt, **options: list(client.stream(prompt, **options)),
        "turn": in_conversation,
        "embed": lambda prompt, **options: client.embed([prompt], **options),
    }

    @settings(max_examples=200, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(list(calls)), PROMPTS, st.data())
    def check(call, prompt, data):
        options = data.draw(EMBEDDING_OPTIONS if call == "embed" else REPLY_OPTIONS)
        if call != "embed":
            options = options | {"max_tokens": min(options["max_tokens"], 20)}
        try:
            calls[call](prompt, timeout=60, **options)
            outcomes["ok"] += 1
        except (InvalidRequest, DeadlineExceeded) as error:
            assert "timeout" not in str(error)  # noqa: PT017
            outcomes["refused"] += 1

    check()
    assert min(outcomes["ok"], outcomes["refused"]) > 30, outcomes
    assert parts() == processes
    assert "outcome=invalid_request" in server.log
    assert not re.search(
        "outcome=(ok|internal)|trace=|could not be sent|failed in the|loop failed|Traceback",
        server.log,
    )
