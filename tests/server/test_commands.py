import json
import re
import socket
import subprocess

import grpc
import pytest
import trustme

from support.commands import nereid
from support.models import SMOL, user
from support.relay import relay
from support.server import ROOT, RawStream, clean_environment, free_ports, wait_until


def test_a_healthy_start_prints_a_few_lines_of_its_own_and_a_command_that_works(server):
    wait_until(lambda: "try: nereid chat" in server.log)
    start = server.log.partition("try: nereid chat")[0]
    # A slow machine adds lines of progress.
    lines = [line for line in start.splitlines() if "%" not in line]
    assert len(lines) < 14
    assert all(re.match(r"\d\d:\d\d:\d\d nereid: ", line) for line in lines), start
    assert not re.search("(?i)error|fail|unable|cannot|warn", start)
    assert re.search(rf"(?s)loaded {SMOL} in float32 on cpu.*KV pool.*{server.api_url}/v1", start)
    command = re.search(r"try: (curl .*)", start)[1]
    reply = subprocess.check_output(command, shell=True, env=clean_environment(), timeout=120)
    assert json.loads(reply)["usage"]["completion_tokens"] > 0


def test_every_served_name_is_listed_and_replies_have_the_first(server):
    def ask(path, body=None):
        with server.http(path, body, server.api_port) as response:
            return json.load(response)

    listed = ask("/v1/models")["data"]
    assert [(each["id"], each.get("parent")) for each in listed] == [(SMOL, None), ("smol", None)]
    assert ask("/v1/models/smol") == listed[1]
    reply = ask("/v1/completions", {"model": "smol", "prompt": "a", "max_tokens": 1})
    assert reply["model"] == SMOL


def test_generate(server, client):
    flags = ["--url", server.url, "--max-tokens", 8]
    chat = client.generate(user("Hi there"), max_tokens=8)
    assert nereid("generate", "Hi there", *flags) == (0, chat.text + "\n", "")
    _, printed, _ = nereid("generate", "-", "--raw", "--json", *flags, stdin=b"\xef\xbb\xbfA\r\nB")
    assert json.loads(printed)["token_ids"] == client.generate("A\nB", max_tokens=8).token_ids
    refusal = (1, "", "nereid: top_p: expected float <= 1.0 (given 7.0)\n")
    assert nereid("generate", "Hi", "--top-p", 7, *flags) == refusal


def test_chat(server, client):
    with client.conversation() as conversation:
        first, second = (
            conversation.generate(t, max_tokens=6).text for t in ("Hi.", "Why\u2028so?")
        )
    lines = "\ufeffHi.\r\n\r\nWhy\u2028so?\n/new\nHi.".encode()
    status, printed, _ = nereid("chat", "--url", server.url, "--max-tokens", 6, stdin=lines)
    assert (status, printed) == (0, f"{first}\n{second}\n{first}\n")


@pytest.mark.parametrize("model", ["ensemble", "conversation"])
def test_the_server_takes_every_row_of_the_perf_analyzer_files(server, model):
    streams = json.loads((ROOT / "benchmarks" / f"perf_analyzer_{model}.json").read_text())["data"]
    sequence = {"sequence_id": 21, "sequence_start": True, "sequence_end": True}
    with RawStream(server) as raw:
        for row in (row for stream in streams for row in stream):
            assert isinstance(row["temperature"][0], float)  # perf_analyzer refuses a bare 0
            values = row | {"max_tokens": 1}
            (response,) = raw.ask(model, values, **(sequence if model == "conversation" else {}))
            assert response["finish_reason"].tolist() == [b"length"]


@pytest.mark.parametrize(
    "command",
    ["generate x --url=", "generate --input=- --url=", "bench --url=", "bench --url=http://"],
)
def test_no_server_is_one_line(command):
    status, _, error = nereid(*f"{command}127.0.0.1:{free_ports()[0]}".split(), stdin=b"Hi")
    assert (status, error.count("\n")) == (1, 1)
    assert "no connection to a server" in error


def test_each_command_sends_the_key_over_tls(server, tmp_path):
    authority, keys = trustme.CA(), []
    own, callers = authority.issue_cert("nereid.test"), authority.issue_cert("caller.test")
    flags = ["--api-key=k3y", "--tls-server-name=nereid.test"]
    files = [authority.cert_pem, callers.cert_chain_pems[0], callers.private_key_pem]
    for name, pem in zip(("ca", "cert", "key"), files, strict=True):
        pem.write_to_path(tmp_path / name)
        flags.append(f"--tls-{name}-file={tmp_path / name}")
    pair = own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes()
    credentials = grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True)

    def note_key(request, context):
        keys.append(dict(context.invocation_metadata()).get("authorization"))

    with relay(server, note_key, credentials) as url:
        for command in ("generate Hi", "generate --input=-", "chat", "bench --requests=1"):
            done = nereid(*command.split(), "--max-tokens=1", "--url", url, *flags, stdin=b"Hi")
            assert done[0] == 0, done
        assert "--update-dir" in nereid("update-weights", "x", "--url", url, *flags)[2]
    assert set(keys) == {"Bearer k3y"}


def serve(*flags):
    ports = zip(("http", "grpc", "metrics", "api"), free_ports(4), strict=True)
    return nereid("serve", *(f"--{name}-port={port}" for name, port in ports), *flags)


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        cause = f"cannot listen on 127.0.0.1 port {port} (--grpc-port): Address already in use"
        assert serve("--grpc-port", port) == (1, "", f"nereid: {cause}\n")


def test_a_model_that_cannot_load_is_one_line(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    status, _, printed = serve(tmp_path)
    progress, error = printed.splitlines()
    assert (status, progress.partition(" ")[2]) == (1, f"nereid: loading {tmp_path}")
    assert "architecture 't5'" in error
