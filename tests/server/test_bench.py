"""`nereid bench`, against the real server and against one whose timing is known."""

import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import trustme

from nereid.cli.bench.report import chart
from support.commands import nereid

SMALL = ["--requests=4", "--prompt-tokens=10", "--max-tokens=6"]


@pytest.mark.parametrize("address", ["url", "api_url"])
def test_its_counts_are_the_servers(server, address):
    server.wait_until_idle()
    before = server.metric("generated_tokens_total")
    status, printed, progress = nereid("bench", "--url", getattr(server, address), *SMALL, "--json")
    level = json.loads(printed)
    assert (status, level["prompt_tokens"], level["output_tokens"]) == (0, 40, 24)
    server.wait_until_idle()
    assert server.metric("generated_tokens_total") - before == 24 + 1  # and one to connect
    assert level["output_tokens_per_second"] == pytest.approx(24 / level["seconds"])
    assert 0 < level["first_token_ms"]["p50"] <= level["request_ms"]["p99"]
    assert level["inter_token_ms"]["p50"] > 0
    assert "/4" in progress


def test_a_sweep_is_printed_saved_and_drawn(server, tmp_path):
    files = ["--output", tmp_path / "levels.json", "--plot", tmp_path / "chart.png"]
    status, table, _ = nereid("bench", "--url", server.url, *SMALL, "--concurrency=4,1", *files)
    levels = json.loads((tmp_path / "levels.json").read_text())
    assert (status, [level["concurrency"] for level in levels]) == (0, [4, 1])
    for line, level in zip(table.splitlines()[2:], levels, strict=True):
        cells = [float(cell) for cell in line.split()]
        assert cells[:3] == [level["concurrency"], 4, 0]
        assert cells[4] == pytest.approx(level["output_tokens_per_second"], abs=0.06)
        assert cells[-1] == pytest.approx(level["request_ms"]["p99"], abs=0.06)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    median = chart("concurrency", levels, "").axes[0].lines[0]
    points = [[x["output_tokens_per_second"], x["first_token_ms"]["p50"]] for x in levels[::-1]]
    assert median.get_xydata().tolist() == points


class Scripted(BaseHTTPRequestHandler):
    """Sends 1 token after 0.2 s, and 4 more together 0.4 s later."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((time.monotonic(), self.headers["authorization"], body))
        number = len(self.server.requests)
        self.send_response(429 if number in self.server.refused else 200)
        self.end_headers()
        if number in self.server.refused:
            return
        usage = {"prompt_tokens": 7, "completion_tokens": 5}
        events = [(0.2, {"choices": [{"text": "a"}]}), (0.4, {"choices": [{"text": "bcde"}]})]
        events += [(0, {"choices": [{"text": "", "finish_reason": "length"}]})]
        events += [(0, {"choices": [], "usage": usage})] * (number not in self.server.cut)
        for pause, event in events:
            time.sleep(pause)
            self.wfile.write(f": alive\r\ndata:{json.dumps(event)}\r\n\r\n".encode())

    def setup(self):
        if self.server.tls:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        super().setup()

    def finish(self):
        super().finish()
        self.request.close()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.socket.listen(256)
        server.requests, server.refused, server.cut, server.tls = [], (), (), None
        server.flags = [f"--url=http://127.0.0.1:{server.server_port}/v1/", "--model=m", "--json"]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_arrivals_are_poisson_and_wait_for_no_reply(scripted):
    status, printed, _ = nereid("bench", *scripted.flags, "--rate=25", "--requests=60")
    level, gaps = json.loads(printed), np.diff([at for at, *_ in scripted.requests[1:]])
    assert (status, level["rate"], level["output_tokens"]) == (0, 25, 300)
    assert gaps.mean() == pytest.approx(1 / 25, rel=0.5)  # a reply takes 0.6 s
    assert gaps.std() > 0.6 * gaps.mean()  # they are equal, in an exponential distribution
    assert 200 <= level["first_token_ms"]["p50"] < 600 <= level["request_ms"]["p50"]
    assert level["inter_token_ms"]["p50"] == pytest.approx(100, rel=0.5)
    assert level["response_gap_ms"]["p50"] == pytest.approx(400, rel=0.5)
    assert len({body["prompt"] for *_, body in scripted.requests}) == 61


def test_failures_are_counted_apart_and_the_key_is_sent(scripted):
    scripted.refused, scripted.cut = (2, 3), (4,)
    status, printed, said = nereid("bench", *scripted.flags, "--requests=5", NEREID_API_KEY="k3y")
    level = json.loads(printed)
    assert (status, level["requests"], level["failed"], level["output_tokens"]) == (1, 2, 3, 10)
    assert "2 requests failed" in said
    assert "answered 429" in said
    assert "without `usage`" in said
    assert {key for _, key, _ in scripted.requests} == {"Bearer k3y"}


def test_https_is_verified(scripted, tmp_path):
    authority, scripted.tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("nereid.test").configure_cert(scripted.tls)
    authority.cert_pem.write_to_path(tmp_path / "ca")
    flags = [flag.replace("http:", "https:") for flag in scripted.flags]
    flags += ["--requests=1", "--tls-ca-file", tmp_path / "ca"]
    assert "certificate verify failed" in nereid("bench", *flags)[2]
    assert nereid("bench", *flags, "--tls-server-name=nereid.test")[0] == 0


def test_a_file_that_cannot_be_written_is_refused_before_the_sweep(scripted, tmp_path):
    path = tmp_path / "missing" / "chart.svg"
    refusal = (1, "", f"nereid: cannot write to {path}\n")
    assert nereid("bench", *scripted.flags, "--plot", path) == refusal
    assert not scripted.requests
