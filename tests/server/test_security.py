"""One `nereid serve` with an API key, mutual TLS, HTTPS and model control, and its refusals."""

import json
import ssl
import subprocess
from contextlib import suppress
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import grpc
import psutil
import pytest
import trustme
from tritonclient.grpc import service_pb2, service_pb2_grpc

from nereid.errors import StartupError
from nereid.serving.triton_flags import TritonFlags
from nereid.settings import Settings
from nereid_client import Client, Tls, Unauthorized, Unavailable
from support.server import (
    ENDLESS,
    NEREID,
    Server,
    clean_environment,
    free_ports,
    is_alive,
    serving,
    wait_until,
)

KEY = "open:sesame,a=b"  # with all of the separators in Triton's flag
NAME = "llm.example.invalid"
WRONG = [None, "Bearer wrong", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", KEY]
GETS = [
    *("", "/logging", "/trace/setting", "/models/stats", "/models/ensemble"),
    *(f"/models/ensemble/{what}" for what in ("config", "stats", "trace/setting", "versions/1")),
    *(f"/{kind}sharedmemory/status" for kind in ("system", "cuda")),
]
POSTS = [
    *("/logging", "/trace/setting", "/repository/index", "/models/ensemble/trace/setting"),
    *(f"/repository/models/absent/{action}" for action in ("load", "unload")),
    *(
        f"/models/ensemble{version}/{what}"
        for version in ("", "/versions/1")
        for what in ("infer", "generate", "generate_stream")
    ),
    *(
        f"/{kind}sharedmemory/region/a/{action}"
        for kind in ("system", "cuda")
        for action in ("register", "unregister")
    ),
]
RPCS = list(service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods)
HEALTH_RPCS = {"ServerLive", "ServerReady", "ModelReady"}
AUTHORITY = trustme.CA()


def issue(folder, owner, name):
    issued = AUTHORITY.issue_cert(name)
    issued.cert_chain_pems[0].write_to_path(folder / f"{owner}.pem")
    issued.private_key_pem.write_to_path(folder / f"{owner}.key")


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pems")
    AUTHORITY.cert_pem.write_to_path(folder / "ca.pem")
    for owner, name in {"triton": NAME, "gateway": "127.0.0.1", "client": "client"}.items():
        issue(folder, owner, name)
    return folder


@pytest.fixture(scope="module")
def tls(pems):
    return Tls(pems / "ca.pem", NAME, pems / "client.pem", pems / "client.key")


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_tiny, pems):
    flags = [f"--api-key={KEY}", "--ask=hello", "--drain-seconds=2"]
    flags += [f"--api-cert={pems}/gateway.pem", f"--api-cert-key={pems}/gateway.key", "--"]
    flags += ["--grpc-use-ssl-mutual=true", "--grpc-root-cert", pems / "ca.pem"]
    flags += [f"--grpc-server-cert={pems}/triton.pem", f"--grpc-server-key={pems}/triton.key"]
    flags += ["--model-control-mode=explicit", "--load-model=*", "--log-info=true"]
    with serving(tmp_path_factory.mktemp("security"), long_tiny, *flags) as started:
        wait_until(lambda: "Still serving" in started.log, 60)
        yield started


@pytest.fixture
def client(server, tls):
    with Client(server.url, api_key=KEY, tls=tls) as connected:
        yield connected


def fetch(url, body=None, authorization=f"Bearer {KEY}", context=None):
    headers = {"content-type": "application/json"}
    headers |= {"authorization": authorization} if authorization else {}
    request = Request(url, None if body is None else json.dumps(body).encode(), headers)
    try:
        with urlopen(request, timeout=120, context=context) as response:
            return response.status, response.read()
    except HTTPError as error:
        return error.code, error.read()


def at_triton(server, path, *arguments):
    return fetch(f"http://127.0.0.1:{server.http_port}/v2{path}", *arguments)


def at_gateway(server, pems, path, *arguments):
    context = ssl.create_default_context(cafile=pems / "ca.pem")
    return fetch(f"https://127.0.0.1:{server.api_port}{path}", *arguments, context=context)


def test_ask_is_answered(server):
    """The first test, so that no other has made tokens."""
    assert server.metric("generated_tokens_total") > 0


def test_every_http_route_of_triton_but_health_asks_for_the_key(server):
    for path, body in [(path, None) for path in GETS] + [(path, {}) for path in POSTS]:
        for wrong in WRONG:
            status, answer = at_triton(server, path, body, wrong)
            assert (status, KEY.encode() in answer) == (403, False), path
        assert at_triton(server, path, body)[0] not in (403, 404, 405), path
    for path in ("/health/live", "/health/ready", "/models/ensemble/ready"):
        assert at_triton(server, path, None, None)[0] == 200


@pytest.mark.parametrize("rpc", RPCS, ids=lambda rpc: rpc.name)
def test_every_rpc_but_health_asks_for_the_key(server, tls, rpc):
    def refuses(authorization):
        names = ["authorization", "triton-grpc-protocol-authorization"] * bool(authorization)
        request = getattr(service_pb2, rpc.input_type.name)()
        call, metadata = getattr(stub, rpc.name), [(name, authorization) for name in names]
        try:
            if rpc.client_streaming:
                list(call(iter([request]), 30, metadata))
            else:
                call(request, 30, metadata)
        except grpc.RpcError as error:
            return "restricted" in error.details() and KEY not in error.details()
        return False

    named = [("grpc.ssl_target_name_override", NAME)]
    with grpc.secure_channel(server.url, tls.credentials(), named) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert {refuses(wrong) for wrong in WRONG} == {rpc.name not in HEALTH_RPCS}
        assert not refuses(f"Bearer {KEY}")


def test_the_gateway_and_both_of_tritons_ports_give_one_text(server, client, pems):
    text = client.generate("the sea", max_tokens=6).text
    body = {"prompt": "the sea", "max_tokens": 6, "temperature": 0}
    assert (
        json.loads(at_gateway(server, pems, "/v1/completions", body)[1])["choices"][0]["text"]
        == text
    )
    assert at_gateway(server, pems, "/v1/completions", body, None)[0] == 401
    assert at_gateway(server, pems, "/health", None, None)[0] == 200
    body = {"text_input": "the sea", "max_tokens": 6}
    assert (
        json.loads(at_triton(server, "/models/ensemble/generate", body)[1])["text_output"] == text
    )


def test_a_client_needs_the_key_and_a_certificate(server, tls):
    with Client(server.url, api_key="", tls=tls) as keyless, pytest.raises(Unauthorized):
        keyless.generate("a")
    for lacking in (None, Tls(tls.ca_file, NAME)):
        with Client(server.url, api_key=KEY, tls=lacking) as other, pytest.raises(Unavailable):
            other.generate("a", timeout=30)


def test_the_key_is_in_no_log_metric_or_command_line(server):
    assert server.processes("authorization=Bearer ***")
    assert server.processes("--api-key=***")
    assert server.processes(KEY) == []
    assert KEY not in server.log
    assert KEY.encode() not in server.http("/metrics", port=server.metrics_port).read()


def test_only_the_four_ports_are_open_and_only_on_loopback(server):
    sockets = [each for process in server.processes() for each in process.net_connections()]
    listening = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    assert {each.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}
    ports = {server.http_port, server.grpc_port, server.metrics_port, server.api_port}
    assert {each.port for each in listening} == ports


def test_readiness_is_true_under_explicit_model_control_too(server, client):
    (engine,) = server.engines()
    for _ in range(2):
        engine.suspend()
        wait_until(lambda: not server.is_ready() and not client.is_ready())
        engine.resume()
        wait_until(lambda: server.is_ready() and client.is_ready())


def test_a_model_is_unloaded_under_a_stream_and_loaded_again(server, client, pems):
    processes = server.processes("bin/tritonserver") + server.engines()
    expected = client.generate("a", max_tokens=6).text
    stream = client.stream("a", timeout=60, **ENDLESS | {"max_tokens": 60000})
    next(stream)
    assert at_triton(server, "/repository/models/generator/unload", {})[0] == 200
    with pytest.raises(Unavailable):
        list(stream)
    wait_until(lambda: not server.processes("/generator/1/model.py"))
    assert at_gateway(server, pems, "/health")[0] == 503
    assert at_triton(server, "/repository/models/ensemble/load", {})[0] == 200
    assert client.generate("a", max_tokens=6).text == expected
    assert at_gateway(server, pems, "/health")[0] == 200
    assert server.processes("bin/tritonserver") + server.engines() == processes


def test_either_part_restarts_after_tritons_certificate_is_renewed(server, pems):
    def serves():
        with suppress(OSError):
            return at_gateway(server, pems, "/health")[0] == 200

    issue(pems, "triton", NAME)
    for part in ("nereid.gateway", "bin/tritonserver"):
        (process,) = server.processes(part)
        process.kill()
        wait_until(lambda: not serves())
        wait_until(serves, 120)
    assert server.processes(KEY) == []


@pytest.mark.long
def test_tls_alone_with_no_http_until_the_supervisor_is_killed(tmp_path, long_tiny, pems):
    command = [NEREID, "serve", "--model", long_tiny, "--no-gateway", "--stall-seconds=6", "--"]
    command += ["--allow-http=false", "--grpc-use-ssl=true"]
    command += [f"--grpc-server-cert={pems}/triton.pem", f"--grpc-server-key={pems}/triton.key"]
    server = Server(tmp_path, command, {"TMPDIR": str(tmp_path)})
    try:
        wait_until(server.is_supervised, 200)
        assert server.processes("nereid.gateway") == []
        (engine,), regions = server.engines(), server.shared_memory()
        with Client(server.url, tls=Tls(pems / "ca.pem", NAME)) as client:
            assert len(client.generate("a", max_tokens=3, ignore_eos=True).token_ids) == 3
            engine.suspend()  # with no request to miss it
            wait_until(lambda: not client.is_ready())
            wait_until(lambda: not is_alive(engine))
        server.process.kill()
        server.process.wait()
        wait_until(lambda: not server.processes(), 60)
        for region in regions:
            region.unlink(missing_ok=True)
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key=two words"], "api_key: expected 1 to 512 ASCII"),
        (["--api-key="], "api_key: expected 1 to 512 ASCII"),
        (["--api-cert=/no/such.pem"], "cannot use --api-cert and --api-cert-key: No such file"),
        (["--api-key=two", "--", "--allow-sagemaker", "1"], "would not ask for --api-key"),
        (["--", "--grpc-use-ssl=true"], "needs --grpc-server-cert and --grpc-server-key"),
    ],
)
def test_an_unsafe_or_broken_setting_is_one_line(flags, cause):
    names = ("http", "grpc", "metrics", "api")
    ports = [f"--{name}-port={port}" for name, port in zip(names, free_ports(4), strict=True)]
    command = [NEREID, "serve", "--model=/no/such/model", *ports, *flags]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=60, env=clean_environment()
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert cause in done.stderr
    assert "two" not in done.stderr


def test_tritons_flags_say_how_to_reach_it(tmp_path):
    trustme.CA().issue_cert("*.example.invalid").cert_chain_pems[0].write_to_path(tmp_path / "c")
    passed = ["--grpc-port", "7", "--grpc-use-ssl=On", f"--grpc-server-cert={tmp_path}/c"]
    flags = TritonFlags(Settings(host="::"), [*passed, "--grpc-server-key=k"])
    reach = flags.client_settings(tmp_path / "c")
    assert (reach.triton_url, reach.triton_name) == ("[::1]:7", "nereid.example.invalid")
    assert (reach.triton_ca, reach.triton_cert) == (f"{tmp_path}/c", None)
    with pytest.raises(StartupError, match="watches Triton through gRPC"):
        TritonFlags(Settings(), ["--allow-grpc=false"])
