"""`nereid gateway`: the gateway alone, in front of a Triton that runs elsewhere."""

import argparse
import importlib.util

from nereid.cli import flags
from nereid.declared import fields_of
from nereid.errors import StartupError
from nereid.settings import Settings
from nereid_client.wire import DEFAULT_URL

SETTINGS = (
    *("host", "api_port", "api_key", "api_cert", "api_cert_key"),
    *("triton_ca", "triton_name", "triton_cert", "triton_cert_key"),
    *("max_body_bytes", "client_timeout_seconds", "drain_seconds"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each setting is also a variable: --api-key is NEREID_API_KEY."
    parser.add_argument(
        "--triton",
        "--triton-url",
        dest="triton_url",
        metavar="URL",
        help=f"Triton's gRPC address, after grpcs:// for TLS. Default: {DEFAULT_URL}.",
    )
    for field in fields_of(Settings):
        if field.name in SETTINGS:
            flags.add_field(parser, field)


def gateway(arguments: argparse.Namespace) -> int:
    for module in ("starlette", "uvicorn", "httptools"):
        if importlib.util.find_spec(module) is None:
            raise StartupError(f"this needs {module}: install Nereid with its [gateway] extra")
    from nereid.gateway.server import serve

    serve(Settings.from_environment(**flags.given(arguments, ("triton_url", *SETTINGS))))
    return 0
