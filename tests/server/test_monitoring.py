"""Metrics, traces and logs, from a server that sends its spans to a local collector."""

import json
import re
import secrets
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import closing, suppress

import pytest
import yaml

from nereid_client import DeadlineExceeded, InvalidRequest, Unavailable
from support.collector import Collector, attributes
from support.server import ROOT, free_ports, serving, wait_until

MONITORING = ROOT / "deploy/monitoring"
QUERIES = [
    target["expr"]
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    for target in panel["targets"]
]
CALLER = "00f067aa0ba902b7"
PLAIN = {"ignore_eos": True, "speculation": "off"}


@pytest.fixture(scope="module")
def collector():
    with Collector() as started:
        yield started


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_tiny, collector):
    flags = ["--max-batch-size=1", "--kv-cache-tokens=65536", "--no-gateway"]
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_HEADERS": "x-tenant=tides",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment=test",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    with serving(tmp_path_factory.mktemp("monitored"), long_tiny, *flags, **variables) as started:
        yield started


def scrape(server):
    with server.http("/metrics", port=server.metrics_port) as page:
        found = re.findall(r"^nereid_(\S+) (\S+)$", page.read().decode(), re.M)
    return {name: float(value) for name, value in found}


def changes(server):
    """Gives a function for how much a series has grown since now."""
    time.sleep(1)  # for earlier requests to be counted
    before = scrape(server)
    return lambda name: server.metric(name) - before[name]


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, f"00-{trace_id}-{CALLER}-{flags}"


def milliseconds(span):
    return (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6


def line_of(server, request_id):
    pattern = rf"request={re.escape(json.dumps(request_id))} (.*)"
    fields = wait_until(lambda: re.search(pattern, server.log), 10)[1]
    return dict(field.split("=") for field in fields.split())


def test_the_dashboard_and_the_manual_name_only_metrics_that_exist(server):
    served = {name.partition("{")[0] for name in scrape(server)}
    assert set(re.findall(r"nereid_(\w+)", " ".join(QUERIES))) <= served
    rows = (ROOT / "docs/monitoring.md").read_text().partition("## Dashboard")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", rows, re.M)))
    assert set(listed) == {re.sub("_(bucket|sum|count)$", "", name) for name in served}


def test_the_compose_profile_joins_its_files_and_services():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    mounts = [each.split(":") for x in ("prometheus", "grafana") for each in services[x]["volumes"]]
    mounted = {ROOT / source for source, *_ in mounts if source.startswith(".")}
    assert mounted == set(MONITORING.iterdir())
    (job,) = yaml.safe_load((MONITORING / "prometheus.yml").read_text())["scrape_configs"]
    for name in ("cpu", "cuda", "gaudi"):
        (alias,) = services[name]["networks"]["default"]["aliases"]
        assert job["static_configs"] == [{"targets": [f"{alias}:8002"]}]


def test_counters_agree_with_what_clients_were_told(server, client):
    grown, options = changes(server), {"speculation": "ngram", "return_details": True}
    replies = [client.generate("the tide " * 9, max_tokens=60, **options) for _ in range(2)]
    for bad in ({"top_p": 7}, {"truncate": 0}, {"stop_token_ids": [999]}):  # each in another part
        with pytest.raises(InvalidRequest):
            client.generate("a", **bad)
    wait_until(lambda: grown('requests_total{outcome="invalid_request"}') == 3, 10)
    assert grown('requests_total{outcome="ok"}') == 2
    expected = {
        "prompt_tokens_total": [reply.prompt_tokens for reply in replies],
        "cached_tokens_total": [reply.cached_tokens for reply in replies],
        "generated_tokens_total": [len(reply.token_ids) for reply in replies],
        "drafted_tokens_total": [reply.details.num_drafted_tokens for reply in replies],
        "accepted_tokens_total": [reply.details.num_accepted_tokens for reply in replies],
    }
    for name, counts in expected.items():
        assert grown(name) == sum(counts), name
    assert replies[1].cached_tokens
    assert replies[1].details.num_drafted_tokens


def test_histograms_hold_each_first_token_and_each_later_one(server, client):
    grown, started = changes(server), time.monotonic()
    options = {"max_tokens": 200, "ignore_eos": True, "return_details": True}
    details = [client.generate("the sea", **options).details for _ in range(3)]
    elapsed = time.monotonic() - started
    wait_until(lambda: grown('inter_token_seconds_bucket{le="+Inf"}') == 3 * 199, 10)
    time.sleep(0.3)  # the narrower buckets follow
    assert (grown("first_token_seconds_count"), grown("inter_token_seconds_count")) == (3, 3 * 199)
    first, later = grown("first_token_seconds_sum"), grown("inter_token_seconds_sum")
    assert sum(each.first_token_ms for each in details) / 1000 <= first
    assert sum(each.total_ms for each in details) / 1000 <= first + later <= elapsed
    series = scrape(server)
    for name in ("first_token_seconds", "inter_token_seconds"):
        bounds, counts = zip(
            *sorted((float(x.split('"')[1]), n) for x, n in series.items() if f"{name}_b" in x),
            strict=True,
        )
        assert list(counts) == sorted(counts)
        assert counts[-1] == series[f"{name}_count"]
        inside = [more - fewer for fewer, more in zip([0, *counts], counts, strict=False)]
        least = sum(n * bound for n, bound in zip(inside, [0, *bounds], strict=False))
        most = sum(n * bound for n, bound in zip(inside, bounds, strict=True) if n)
        assert least <= series[f"{name}_sum"] <= most


@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not on the PATH")
def test_prometheus_answers_every_query_of_the_dashboard(server, client, tmp_path):
    config = (MONITORING / "prometheus.yml").read_text().replace("5s", "1s")
    (tmp_path / "prometheus.yml").write_text(
        config.replace("nereid:8002", f"127.0.0.1:{server.metrics_port}")
    )
    address = f"127.0.0.1:{free_ports()[0]}"

    def has_values(query):
        arguments = urllib.parse.urlencode({"query": query.replace("$__rate_interval", "1m")})
        url = f"http://{address}/api/v1/query?{arguments}"
        with suppress(OSError), urllib.request.urlopen(url, timeout=10) as page:
            values = [each["value"][1] for each in json.load(page)["data"]["result"]]
            return values and "NaN" not in values

    with subprocess.Popen(["prometheus", f"--web.listen-address={address}"], cwd=tmp_path) as own:
        try:
            talk = {"max_tokens": 40, "speculation": "ngram"}
            wait_until(lambda: client.generate("a" * 9, **talk) and all(map(has_values, QUERIES)))
        finally:
            own.terminate()


def test_spans_join_the_callers_trace_and_show_where_the_time_went(server, client, collector):
    trace_id, traceparent = new_trace()
    options = PLAIN | {"traceparent": traceparent, "request_id": "r-1", "return_details": True}
    started = time.time_ns()
    reply = client.generate("the long sea " * 200, max_tokens=300, priority=3, **options)
    ended = time.time_ns()
    spans = wait_until(lambda: collector.trace(trace_id))
    whole, phases = spans["request"], [spans[name] for name in ("queue", "prefill", "decode")]
    assert whole.parent_span_id.hex() == CALLER
    assert {span.parent_span_id for span in phases} == {whole.span_id}
    starts = [span.start_time_unix_nano for span in phases]
    ends = [span.end_time_unix_nano for span in phases]
    assert [whole.start_time_unix_nano, *ends] == [*starts, whole.end_time_unix_nano]
    assert started < starts[0] < starts[1] < starts[2] < ends[2] < ended
    assert milliseconds(phases[1]) >= reply.details.first_token_ms - reply.details.queue_ms - 0.1
    told = attributes(whole)
    assert (told["nereid.request_id"], told["nereid.priority"]) == ("r-1", 3)
    assert told["gen_ai.usage.input_tokens"] == reply.prompt_tokens
    assert told["gen_ai.usage.output_tokens"] == 300
    resource = collector.resources[-1]
    assert (resource["service.name"], resource["deployment.environment"]) == ("nereid", "test")
    assert collector.headers[-1]["x-tenant"] == "tides"
    line = line_of(server, "r-1")
    assert (line["outcome"], line["output_tokens"], line["trace"]) == ("ok", "300", trace_id)


def test_a_request_that_fails_has_the_spans_that_it_reached(client, collector):
    (running, first), (queued, second), (refused, third) = (new_trace() for _ in range(3))
    with closing(client.stream("a", traceparent=first, **PLAIN)) as stream:
        next(stream)
        with pytest.raises(DeadlineExceeded):
            client.generate("b", deadline_ms=200, traceparent=second)
    with pytest.raises(InvalidRequest):
        client.generate("c", top_p=7, traceparent=third)
    for trace_id, outcome, phases in [
        (running, "cancelled", {"queue", "prefill", "decode"}),
        (queued, "deadline_exceeded", {"queue"}),
        (refused, "invalid_request", set()),
    ]:
        spans = wait_until(lambda trace_id=trace_id: collector.trace(trace_id))
        assert set(spans) == {"request", *phases}
        assert attributes(spans["request"])["error.type"] == outcome
        assert spans["request"].status.code == spans["request"].status.STATUS_CODE_ERROR
    assert milliseconds(collector.trace(queued)["queue"]) >= 200


def test_turns_and_embeddings_are_traced(client, collector):
    (turn, first), (embedding, second) = new_trace(), new_trace()
    with client.conversation() as conversation:
        conversation.generate("hello", max_tokens=3, traceparent=first)
    client.embed(["the sea"], traceparent=second)
    assert len(wait_until(lambda: collector.trace(turn))) == 4
    assert set(wait_until(lambda: collector.trace(embedding))) == {"request", "queue", "prefill"}


def test_the_caller_decides_the_sampling_and_a_bad_parent_starts_a_trace(server, client, collector):
    unsampled, traceparent = new_trace(flags="00")
    client.generate("a", max_tokens=1, traceparent=traceparent, request_id="unsampled")
    client.generate("a", max_tokens=1, traceparent="nonsense", request_id="orphan")
    trace_id = line_of(server, "orphan")["trace"]
    assert wait_until(lambda: collector.trace(trace_id))["request"].parent_span_id == b""
    assert "trace" not in line_of(server, "unsampled")
    assert not collector.trace(unsampled)


def test_a_collector_that_hangs_holds_up_no_request(server, client, collector):
    collector.is_answering.clear()
    try:
        calls = len(collector.bodies)
        client.generate("a", max_tokens=1)
        wait_until(lambda: len(collector.bodies) > calls)
        client.generate("a", max_tokens=50, timeout=5, request_id="unhindered", **PLAIN)
        trace_id = line_of(server, "unhindered")["trace"]
        assert not collector.trace(trace_id)
    finally:
        collector.is_answering.set()
    wait_until(lambda: collector.trace(trace_id))


def test_no_text_of_a_request_reaches_the_log_or_a_span(server, client, collector):
    secret = "swordfish"
    client.generate(secret, max_tokens=5, stop_words=[secret], cache_salt=secret)
    quoted = [
        {"stop_words": [secret] * 33},
        {"speculation": secret},
        {"guided_decoding_guide_type": "regex", "guided_decoding_guide": f"({secret}"},
        {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": {"type": secret}},
    ]
    for index, options in enumerate(quoted):
        with pytest.raises(InvalidRequest, match=secret):
            client.generate(secret, request_id=f"quoted {index}", **options)
        line = line_of(server, f"quoted {index}")
        assert (line["outcome"], line["input"]) == ("invalid_request", list(options)[-1])
    wait_until(lambda: collector.trace(line["trace"]))
    assert secret not in server.log
    assert secret.encode() not in b"".join(collector.bodies)


def test_a_callers_id_cannot_forge_a_line_or_fill_the_log(server, client):
    forged = 'x" outcome=ok\n12:00:00 nereid: forged \x1b[2J\x7f\u2028%s'
    for request_id in (forged, "y" * 10000):
        client.generate("a", max_tokens=1, request_id=request_id)
        assert line_of(server, request_id[:128])["output_tokens"] == "1"
    assert not re.search(r"^12:00:00 nereid: forged|[\x1b\x7f\u2028]", server.log, re.M)


def test_a_restart_of_the_engine_is_counted_once(server, client):
    grown, stream = changes(server), client.stream("a", request_id="victim", **PLAIN)
    next(stream)
    wait_until(lambda: server.metric("requests_running"))
    server.engines()[0].kill()
    with pytest.raises(Unavailable):
        list(stream)
    assert line_of(server, "victim")["outcome"] == "unavailable"
    assert server.metric("requests_running") == 0
    wait_until(lambda: server.metric("engine_restarts_total") and server.is_ready(), 120)
    assert server.metric("engine_restarts_total") == 1
    assert grown('requests_total{outcome="unavailable"}') == 1
    assert server.metric("triton_restarts") == 0


def test_a_restart_of_triton_is_counted(server):
    (triton,) = server.processes("bin/tritonserver")
    triton.kill()
    triton.wait(30)
    wait_until(server.is_ready, 120)
    assert (server.metric("triton_restarts"), server.metric("kv_pages")) == (1, 65536 / 16)
