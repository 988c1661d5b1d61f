"""`nereid gateway`, apart from a Triton that asks for a key and mutual TLS, and has little room."""

import http.client
import json
import socket
import ssl
import subprocess
from contextlib import ExitStack, closing, contextmanager, suppress

import openai
import pytest
import trustme
from huggingface_hub import InferenceClient
from huggingface_hub.errors import OverloadedError
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nereid.gateway.openai.chat import ChatRequest
from nereid.gateway.openai.completions import CompletionRequest
from nereid.gateway.openai.embeddings import EmbeddingRequest
from nereid.gateway.tgi import GenerateParameters
from nereid_client import Client, Tls, Unauthorized
from support.collector import Collector
from support.models import user
from support.scripted import save_scripted
from support.server import NEREID, clean_environment, free_ports, serving, wait_until

KEY = "open-sesame"
AUTHORIZED = {"authorization": f"Bearer {KEY}"}
ENDLESS = {"prompt": "a", "max_tokens": 60000}
SCRIPTS = [
    ["<mistral>", "[TOOL_CALLS]", "weather", "[ARGS]", '{"city"', ': "Oslo"}'],
    [
        "<hermes>",
        "Wait.\n",
        "<tool_call>",
        '{"name": "weather", ',
        '"arguments": {"city": "Os',
        'lo"}}',
        "</tool_call>",
    ],
]
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pem"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    blobs = {
        "ca": authority.cert_pem,
        "cert": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return {name: str(folder / name) for name in blobs}


@pytest.fixture(scope="module")
def collector():
    with Collector() as started:
        yield started


@pytest.fixture(scope="module")
def server(tmp_path_factory, pem, collector):
    folder = tmp_path_factory.mktemp("guarded")
    save_scripted(folder / "model", SCRIPTS)
    flags = ["--no-gateway", "--served-model-name=parrot", "--max-batch-size=2", "--max-queue=0"]
    flags += ["--log-requests=all", "--speculation=off", "--stream-interval-ms=0", "--"]
    flags += ["--grpc-use-ssl=1", "--grpc-use-ssl-mutual=1", f"--grpc-root-cert={pem['ca']}"]
    flags += [f"--grpc-server-cert={pem['cert']}", f"--grpc-server-key={pem['key']}"]
    variables = {"NEREID_API_KEY": KEY, "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    with serving(folder, folder / "model", *flags, **variables) as started:
        yield started


class Gateway:
    def __init__(self, port, process, log, context):
        self.port, self.process, self.log, self._context = port, process, log, context
        self.url = f"http://127.0.0.1:{port}"

    def connect(self):
        if self._context:
            return http.client.HTTPSConnection(
                "127.0.0.1", self.port, timeout=60, context=self._context
            )
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    @contextmanager
    def sending(self, path, body=None, headers=AUTHORIZED):
        with closing(self.connect()) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, headers)
            yield connection

    def ask(self, *request, **how):
        with self.sending(*request, **how) as connection:
            reply = connection.getresponse()
            reply.text = reply.read().decode()
            return reply

    def listens(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(ConnectionError):
            return self.ask("/health")


@pytest.fixture(scope="module")
def start(tmp_path_factory, server, pem):
    @contextmanager
    def start(*flags, context=None):
        (port,), log = free_ports(1), tmp_path_factory.mktemp("gateway") / "log"
        command = [NEREID, "gateway", "--triton", server.url, f"--api-port={port}"]
        command += [f"--triton-ca={pem['ca']}", f"--triton-cert={pem['cert']}"]
        command += [f"--triton-cert-key={pem['key']}", *flags]
        with log.open("w") as file:
            process = subprocess.Popen(
                command, stderr=file, env=clean_environment(NEREID_API_KEY=KEY)
            )
        try:
            gateway = Gateway(port, process, log, context)
            wait_until(gateway.listens, 60)
            yield gateway
        finally:
            process.kill()
            process.wait()
        assert "Traceback" not in log.read_text()

    return start


@pytest.fixture(scope="module")
def shared_gateway(start):
    with start("--client-timeout-seconds=2", "--max-body-bytes=100000") as started:
        yield started


@pytest.fixture
def gateway(server, shared_gateway):
    yield shared_gateway
    server.wait_until_idle()


def test_every_route_but_health_needs_the_key(gateway):
    assert gateway.ask("/health", headers={}).status == 200
    for wrong in ("", KEY, f"Basic {KEY}", f"Bearer {KEY}!", "Bearer \xe9"):
        for path in ("/v1/models", "/v1/models/parrot", "/info"):
            assert gateway.ask(path, headers={"authorization": wrong}).status == 401
    for path in (
        "/",
        "/generate",
        "/generate_stream",
        "/v1/completions",
        "/v1/chat/completions",
        "/v1/embeddings",
    ):
        assert gateway.ask(path, b"not even read", headers={}).status == 401
    with pytest.raises(openai.AuthenticationError, match="API key"):
        openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="other").models.list()
    for path in ("/v1/models", "/v1/models/"):
        assert json.loads(gateway.ask(path).text)["data"][0]["id"] == "parrot"
    assert json.loads(gateway.ask("/v1/images").text)["error"]["code"] == "unknown_url"


def test_the_client_takes_a_key_and_certificates(server, pem, monkeypatch):
    tls = Tls(pem["ca"], cert_file=pem["cert"], key_file=pem["key"])
    monkeypatch.setenv("NEREID_API_KEY", KEY)
    with Client(server.url, tls=tls) as client:
        assert client.generate("a", max_tokens=3).text == "aaa"
    with Client(server.url, tls=tls, api_key="other") as client:
        for call in (lambda: client.generate("a"), lambda: client.embed(["a"])):
            with pytest.raises(Unauthorized):
                call()


def test_https_and_a_key_that_triton_refuses(start, pem):
    flags = f"--api-cert={pem['cert']}", f"--api-cert-key={pem['key']}", "--api-key=other"
    with start(*flags, context=ssl.create_default_context(cafile=pem["ca"])) as gateway:
        assert gateway.ask("/health").status == 503
        assert gateway.ask("/v1/models", headers={"authorization": "Bearer other"}).status == 502


def test_without_triton_it_listens_and_says_so(start):
    with start(f"--triton=127.0.0.1:{free_ports(1)[0]}") as gateway:
        assert gateway.ask("/health").status == 503
        refusal = gateway.ask("/v1/completions", ENDLESS | {"stream": True})
        assert refusal.status == 503
        assert "Triton, which may be starting" in refusal.text


@pytest.mark.parametrize("cue", ["<mistral>", "<hermes>"])
def test_the_models_own_calls_are_parsed_and_can_be_answered(gateway, cue):
    api = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEY).chat.completions
    asked = {"model": "parrot", "messages": user(cue), "tools": TOOLS, "max_tokens": 20}
    (whole,) = api.create(**asked).choices
    with api.stream(**asked) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Oslo"}')
        assert (choice.message.content or "") == ("Wait." if cue == "<hermes>" else "")
        assert choice.finish_reason == "tool_calls"
    asked["messages"] += [
        streamed.message,
        {"role": "tool", "tool_call_id": call.id, "content": "b"},
    ]
    assert api.create(**asked).choices[0].message.content == "a" * 20


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "not JSON"),
        (b'{"prompt": "\xff"}', 400, "not JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": ' + b"[" * 50_000, 400, "nested"),
        (b" " * 3_000_000, 413, "100000 bytes"),
        ([b" " * 60_000] * 2, 413, "100000 bytes"),  # in chunks, with no length
    ],
    ids=lambda value: str(value)[:15],
)
def test_a_bad_body(gateway, body, status, words):
    reply = gateway.ask("/v1/completions", body)
    assert reply.status == status
    assert words in json.loads(reply.text)["error"]["message"]


def test_an_offer_of_http_2_is_served_as_http_1(server, gateway):
    headers = AUTHORIZED | {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c"}
    body = json.dumps(ENDLESS | {"max_tokens": 3})
    with closing(gateway.connect()) as connection:
        for _ in range(2):
            connection.request("POST", "/v1/completions", body, headers)
            assert json.load(connection.getresponse())["choices"][0]["text"] == "aaa"
    with gateway.sending("/v1/completions", ENDLESS, headers | {"x-request-id": "h2c"}):
        wait_until(lambda: server.metric("requests_running"))
    wait_until(lambda: 'request="h2c" outcome=cancelled' in server.log)
    assert "upgrade" not in gateway.log.read_text()


def test_a_refusal_names_the_routes_own_field(gateway):
    def error(path, body):
        return json.loads(gateway.ask(path, body).text)["error"]

    for inputs in ([[-1]], [[10**6]], [[5], [10**6]]):
        assert error("/v1/embeddings", {"input": inputs})["param"] == "input"
    tools = [{"function": {"name": "f", "parameters": {"not": {"required": ["a"]}}}}]
    body = {"messages": user("a"), "tools": tools, "tool_choice": "required"}
    assert error("/v1/chat/completions", body)["message"] == 'tools: Unimplemented keys: ["not"]'


def test_a_client_that_sends_too_little_or_too_much_is_dropped(gateway):
    head = f"POST /generate HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {KEY}\r\n"
    answers = {
        "": b"",
        head: b"",
        head + "content-length: 9\r\n\r\n{": b"HTTP/1.1 408",
        head + "padding: " + "a" * 66_000: b"HTTP/1.1 400",
    }
    with ExitStack() as stack:
        address = "127.0.0.1", gateway.port
        connections = [stack.enter_context(socket.create_connection(address, 20)) for _ in answers]
        for connection, sent in zip(connections, answers, strict=True):
            connection.sendall(sent.encode())
        assert [connection.recv(12) for connection in connections] == list(answers.values())
    with socket.create_connection(address, 20) as refused:
        refused.sendall(f"{head}content-length: 100001\r\n\r\n".encode())
        assert refused.recv(12) == b"HTTP/1.1 413"
        refused.sendall(b"{")
        assert b"100000 bytes" in refused.makefile("rb").read()  # to its end


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", ENDLESS),
        ("/v1/completions", ENDLESS | {"prompt": ["a", "b"], "stream": True}),
        ("/generate_stream", {"inputs": "a", "parameters": {"max_new_tokens": 60000}}),
    ],
)
def test_a_client_that_leaves_cancels_its_request(server, gateway, path, body):
    name = f"leaves-{len(path)}-{len(body)}"
    with gateway.sending(path, body, AUTHORIZED | {"x-request-id": name}):
        wait_until(lambda: server.metric("requests_running"))
    wait_until(lambda: f'request="{name}" outcome=cancelled' in server.log)


def test_one_bad_prompt_cancels_the_others(server, gateway):
    headers = AUTHORIZED | {"x-request-id": "mixed"}
    reply = gateway.ask("/v1/completions", ENDLESS | {"prompt": [[5], [10**6]]}, headers)
    assert reply.status == 400
    wait_until(lambda: 'request="mixed" outcome=cancelled' in server.log)


def test_a_reader_that_stalls_is_dropped_while_others_go_on(server, gateway):
    body = ENDLESS | {"stream": True, "logprobs": 20}
    with gateway.sending("/v1/completions", body, AUTHORIZED | {"x-request-id": "stalls"}):
        wait_until(lambda: server.metric("requests_running"))
        assert '"aaa"' in gateway.ask("/v1/completions", ENDLESS | {"max_tokens": 3}).text
        wait_until(lambda: 'request="stalls" outcome=cancelled' in server.log)


def test_overload_is_a_429_even_for_a_stream(server, gateway):
    with gateway.sending("/v1/completions", ENDLESS | {"prompt": ["a", "b"]}):
        wait_until(lambda: server.metric("requests_running") == 2)
        for stream in (False, True):
            reply = gateway.ask("/v1/completions", ENDLESS | {"stream": stream})
            assert (reply.status, reply.headers["retry-after"]) == (429, "1")
            with pytest.raises(OverloadedError):
                InferenceClient(gateway.url, token=KEY).text_generation("a", stream=stream)
        assert gateway.ask("/health").status == 200


def test_a_deadline_is_a_504_or_a_streams_last_event(gateway):
    assert gateway.ask("/v1/completions", ENDLESS | {"deadline_ms": 50}).status == 504
    api = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEY).chat.completions
    chunks = api.create(
        model="parrot", messages=user("a"), stream=True, extra_body={"deadline_ms": 1000}
    )
    with pytest.raises(openai.APIError) as raised:
        list(chunks)
    assert raised.value.code == "deadline_exceeded"


def test_a_request_id_reaches_the_log_and_comes_back(server, gateway):
    body = {"prompt": "a secret", "max_tokens": 1}
    for given_id in ("order-7", 'a "b" %s'):
        headers = AUTHORIZED | {"x-request-id": given_id, "traceparent": "malformed " * 20}
        reply = gateway.ask("/v1/completions", body, headers)
        used = reply.headers["x-request-id"]
        assert (used == given_id) == (given_id == "order-7")
        assert json.loads(reply.text)["id"] == f"cmpl-{used}"
        wait_until(lambda: f'request="{used}" outcome=ok' in server.log)  # noqa: B023
    assert not any(word in server.log + gateway.log.read_text() for word in ("secret", KEY))


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/embeddings", "/generate"])
def test_the_callers_trace_is_joined(gateway, collector, path):
    trace, parent = f"{len(path):032x}", "00f067aa0ba902b7"
    body = {"inputs": "a"} if path == "/generate" else ROUTES[path][1]
    gateway.ask(path, body, AUTHORIZED | {"traceparent": f"00-{trace}-{parent}-01"})
    assert wait_until(lambda: collector.trace(trace))["request"].parent_span_id.hex() == parent


def test_sigterm_lets_a_stream_finish_and_ends_one_that_will_not(server, start):
    with start("--drain-seconds=3") as gateway, ExitStack() as stack:
        bodies = [ENDLESS | {"stream": True, "max_tokens": count} for count in (60000, 60)]
        endless, short = (
            stack.enter_context(gateway.sending("/v1/completions", x)).getresponse() for x in bodies
        )
        gateway.process.terminate()
        assert short.read().endswith(b"data: [DONE]\n\n")
        assert b"shutting down" in endless.read().splitlines()[-2]
        assert gateway.process.wait(30) == 0
    server.wait_until_idle()


VALUES = st.recursive(
    st.sampled_from(
        [None, True, False, -1, 0, 1, 2, 0.5, 1e39, 2**31, 2**64, "", "a", "\0", "required", TOOLS]
    ),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "5", "json", "function", "role", "value"]), inner, max_size=2
        )
    ),
    max_leaves=3,
)
ROUTES = {
    "/v1/completions": (CompletionRequest, {"prompt": "a", "max_tokens": 2, "deadline_ms": 500}),
    "/v1/chat/completions": (
        ChatRequest,
        {"messages": user("a"), "max_tokens": 2, "deadline_ms": 500},
    ),
    "/v1/embeddings": (EmbeddingRequest, {"input": "a"}),
    "/generate": (GenerateParameters, {"max_new_tokens": 2, "details": True}),
}


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_no_field_makes_the_gateway_fail(shared_gateway, data):
    path = data.draw(st.sampled_from(list(ROUTES)))
    struct, body = ROUTES[path]
    names = st.sampled_from(struct.__struct_fields__)
    body = body | data.draw(st.dictionaries(names, VALUES, min_size=1, max_size=2))
    reply = shared_gateway.ask(
        path, {"inputs": "a", "parameters": body} if struct is GenerateParameters else body
    )
    assert reply.status in (200, 400, 404, 422, 429, 504), reply.text
    assert '"internal"' not in reply.text
