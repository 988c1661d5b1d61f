"""`nereid gateway`: the gateway alone, in front of a Triton that runs elsewhere."""

import argparse
import os

from nereid.cli import extras, flags
from nereid.serving.key_masking import hide_from_ps
from nereid.settings import Settings
from nereid_client.wire import DEFAULT_URL

SETTINGS = (
    *("host", "api_port", "api_key", "api_cert", "api_cert_key"),
    *("triton_ca", "triton_name", "triton_cert", "triton_cert_key"),
    *("max_body_bytes", "client_timeout_seconds", "drain_seconds", "gateway_workers"),
    *("allowed_origins", "log_requests", "stall_seconds", "image_hosts", "image_fetch_seconds"),
    *("reasoning", "keepalive_seconds", "max_stored_bytes", "metrics_url", "metrics_port"),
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
    flags.add_settings(parser, SETTINGS)


def gateway(arguments: argparse.Namespace) -> int:
    extras.require("gateway", *extras.GATEWAY)
    from nereid.gateway.server import serve

    settings = Settings.from_environment(**flags.given(arguments, ("triton_url", *SETTINGS)))
    if arguments.api_key:
        hide_from_ps(os.getpid(), arguments.api_key)
    serve(settings)
    return 0
