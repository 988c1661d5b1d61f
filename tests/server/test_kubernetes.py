"""The example is not run on a cluster. What it names is checked against a real server."""

import re

import pytest
import yaml

from nereid.cli import flags
from nereid.cli.main import make_parser
from nereid.declared import build
from nereid.errors import StartupError
from nereid.serving.supervisor import EXIT_SECONDS
from nereid.settings import Settings, variable_for
from support.server import ROOT, wait_until


def manifests(name):
    return yaml.safe_load_all((ROOT / "deploy/kubernetes" / name).read_text())


DEPLOYMENT, SERVICE, AUTOSCALER = manifests("nereid.yaml")
(SCALED,), (CHART_VALUES,) = manifests("keda.yaml"), manifests("endpoint-picker.values.yaml")
POD = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
PORTS = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}


@pytest.fixture
def settings():
    arguments = make_parser().parse_args(CONTAINER["command"][1:] + CONTAINER["args"])
    return build(Settings, flags.given(arguments, Settings.__struct_fields__), StartupError)


def test_its_flags_variables_and_ports_are_the_servers(settings):
    variables = {variable_for(name) for name in Settings.__struct_fields__}
    assert {each["name"] for each in CONTAINER["env"]} <= variables
    assert {name: getattr(settings, f"{name}_port") for name in PORTS} == PORTS
    assert all(PORTS[port["targetPort"]] == port["port"] for port in SERVICE["spec"]["ports"])
    assert SERVICE["spec"]["selector"] == POD["metadata"]["labels"]
    for image in ("Dockerfile", "Dockerfile.cpu", "Dockerfile.gaudi"):
        assert f"EXPOSE {' '.join(map(str, PORTS.values()))}\n" in (ROOT / image).read_text()


def test_the_pod_waits_for_the_servers_own_drain_and_restarts(settings):
    pause = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    longest = pause + settings.drain_seconds + 3 * EXIT_SECONDS
    assert POD["spec"]["terminationGracePeriodSeconds"] > longest
    probe = CONTAINER["livenessProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] > 2 * settings.stall_seconds


def test_its_probes_and_its_metric_answer(server):
    for kind in ("startup", "readiness", "liveness"):
        probe = CONTAINER[f"{kind}Probe"]["httpGet"]
        with server.http(probe["path"], port=getattr(server, f"{probe['port']}_port")) as answer:
            assert answer.status == 200
    scraping, (metric,) = POD["metadata"]["annotations"], AUTOSCALER["spec"]["metrics"]
    assert int(scraping["prometheus.io/port"]) == PORTS["metrics"]
    with server.http(scraping["prometheus.io/path"], port=server.metrics_port) as page:
        assert f"# TYPE {metric['pods']['metric']['name']} gauge" in page.read().decode()
    assert AUTOSCALER["spec"]["scaleTargetRef"]["name"] == DEPLOYMENT["metadata"]["name"]


def picker_metrics():
    picker = CHART_VALUES["router"]["epp"]
    config = yaml.safe_load(picker["pluginsCustomConfig"][picker["pluginsConfigFile"]])
    plugins = {plugin["type"]: plugin.get("parameters") for plugin in config["plugins"]}
    assert {each["pluginRef"] for each in config["schedulingProfiles"][0]["plugins"]} < {*plugins}
    (engine,) = plugins["core-metrics-extractor"]["engineConfigs"]
    assert engine.pop("name") == plugins["core-metrics-extractor"]["defaultEngine"]
    assert plugins["metrics-data-source"]["port"] == PORTS["metrics"]
    return plugins["metrics-data-source"]["path"], engine


def test_the_endpoint_picker_and_keda_find_the_pods():
    pods = CHART_VALUES["router"]["modelServers"]
    assert pods["matchLabels"] == POD["metadata"]["labels"]
    assert pods["targetPorts"] == [{"number": PORTS["api"]}]
    assert SCALED["spec"]["scaleTargetRef"] == AUTOSCALER["spec"]["scaleTargetRef"]
    taken_over = SCALED["spec"]["advanced"]["horizontalPodAutoscalerConfig"]["name"]
    assert taken_over == AUTOSCALER["metadata"]["name"]


def test_the_endpoint_picker_and_keda_read_a_running_request(server, client):
    path, names = picker_metrics()
    del names["loraSpec"]  # which only a server with adapters has
    queries = [trigger["metadata"]["query"] for trigger in SCALED["spec"]["triggers"]]
    assert {re.search(r"nereid_\w+", query)[0] for query in queries} < {*names.values()}

    def scrape():
        with server.http(path, port=server.metrics_port) as page:
            values = dict(re.findall(r"^(nereid_\w+) (\S+)$", page.read().decode(), re.M))
        return {spec: float(values[name]) for spec, name in names.items()}

    stream = client.stream([7] * 1000, max_tokens=4000, ignore_eos=True)
    next(stream)
    seen = wait_until(lambda: (seen := scrape())["kvUsageSpec"] > 0 and seen)
    assert (seen["runningRequestsSpec"], seen["queuedRequestsSpec"]) == (1, 0)
    tokens = seen["cacheBlockSizeSpec"] * seen["cacheNumBlocksSpec"]
    assert tokens == 16 * server.metric("kv_pages")
    assert 0 < seen["kvUsageSpec"] * tokens < 5000
    wait_until(lambda: scrape()["kvUsageSpec"] * tokens > 1000)
    stream.close()
    wait_until(lambda: scrape()["kvUsageSpec"] == 0)
