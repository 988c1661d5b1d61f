"""The example is not run on a cluster. What it names is checked against a real server."""

import pytest
import yaml

from nereid.cli import flags
from nereid.cli.main import make_parser
from nereid.declared import build
from nereid.errors import StartupError
from nereid.serving.supervisor import EXIT_SECONDS
from nereid.settings import Settings, variable_for
from support.server import ROOT

DEPLOYMENT, SERVICE, AUTOSCALER = yaml.safe_load_all(
    (ROOT / "deploy/kubernetes/nereid.yaml").read_text()
)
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
    for image in ("Dockerfile", "Dockerfile.gaudi"):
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
