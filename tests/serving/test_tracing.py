"""Which of the standard variables turn tracing on. Nothing is sent anywhere."""

import os

import pytest

from nereid.backend.tracing import is_tracing_on

ENDPOINT = {"EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


@pytest.mark.parametrize(
    ("variables", "is_on", "warns"),
    [
        ({}, False, False),
        ({"EXPORTER_OTLP_ENDPOINT": "", "SERVICE_NAME": "mine"}, False, False),
        (ENDPOINT, True, False),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:4318/v1/traces"}, True, False),
        ({"TRACES_EXPORTER": "otlp"}, True, False),
        (ENDPOINT | {"TRACES_EXPORTER": "none"}, False, False),
        (ENDPOINT | {"SDK_DISABLED": "TRUE"}, False, False),
        (ENDPOINT | {"EXPORTER_OTLP_PROTOCOL": "http/protobuf"}, True, False),
        (ENDPOINT | {"EXPORTER_OTLP_PROTOCOL": "grpc"}, False, True),
        ({"TRACES_EXPORTER": "zipkin"}, False, True),
    ],
)
def test_the_variables_decide(monkeypatch, caplog, variables, is_on, warns):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    assert (is_tracing_on(), "tracing is off" in caplog.text) == (is_on, warns)
