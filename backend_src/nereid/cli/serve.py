"""`nereid serve` and `nereid tritonserver`."""

import argparse
import os
import sys
from functools import partial
from typing import NoReturn

from nereid.cli import extras, flags, follow
from nereid.cli.generate import print_reply
from nereid.gateway.model import tls_of
from nereid.logs import log_to_stderr
from nereid.processes import torchrun_place
from nereid.settings import Settings
from nereid_client import Client, InvalidRequest, NereidError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each setting is also a variable: --kv-cache-tokens is NEREID_KV_CACHE_TOKENS."
    flags.add_settings(parser, Settings.__struct_fields__)
    parser.add_argument("--ask", metavar="TEXT", help="Once ready, stream a reply to this.")
    parser.add_argument(
        "triton_arguments", nargs="*", metavar="-- TRITON_FLAG", help="Passed on to tritonserver."
    )


def serve(arguments: argparse.Namespace) -> int:
    settings = Settings.from_environment(**flags.given(arguments, Settings.__struct_fields__))
    extras.require("server", *extras.ENGINE, "cryptography", *extras.GATEWAY * settings.gateway)
    from nereid.serving import supervisor

    if settings.gateway:
        from nereid.gateway.origins import parse_origins

        parse_origins(settings.allowed_origins)  # a mistake shows now, not after the model loads
    log_to_stderr()
    if place := torchrun_place():
        follow.check_place(settings, place)
        if place.rank:
            follow.keep_following(settings, place.rank)
            return 0
    supervisor.serve(settings, arguments.triton_arguments, partial(_ask, arguments.ask))
    return 0


def tritonserver(arguments: list[str]) -> NoReturn:
    extras.require("server", *extras.ENGINE)
    from nereid.serving.tritonserver import tritonserver_command

    command, environment = tritonserver_command()
    os.execve(command[0], command + arguments, environment)


def _ask(question: str | None, settings: Settings) -> None:
    if question is None:
        return
    print(f"\n> {question}", flush=True)
    with Client(settings.triton_address, api_key=settings.api_key, tls=tls_of(settings)) as client:
        try:
            try:
                print_reply(client.stream([{"role": "user", "content": question}], max_tokens=200))
            except InvalidRequest:  # the model has no chat template
                print_reply(client.stream(question, max_tokens=50))
        except NereidError as error:
            print(f"nereid: {error}", file=sys.stderr)
    print("\nStill serving. Try `nereid chat` in another terminal; Ctrl-C stops.", file=sys.stderr)
