"""`nereid update-weights`."""

import argparse

from nereid.cli import flags
from nereid_client import Client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="A checkpoint's path inside the server's --update-dir.")
    flags.add_connection(parser)


def update(arguments: argparse.Namespace) -> int:
    with Client(**flags.connection(arguments)) as client:
        version = client.update_weights(arguments.name, timeout=arguments.timeout)
    print(f"weights version {version}")
    return 0
