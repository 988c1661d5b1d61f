"""`nereid serve` and `nereid tritonserver`."""

import argparse
import importlib.util
import os
import sys
from functools import partial
from typing import NoReturn

from nereid.cli import flags, follow
from nereid.cli.talk import print_reply
from nereid.declared import fields_of
from nereid.errors import StartupError
from nereid.gateway.model import tls_of
from nereid.logs import log_to_stderr
from nereid.processes import torchrun_place
from nereid.settings import Settings
from nereid_client import Client, InvalidRequest, NereidError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each setting is also a variable: --kv-cache-tokens is NEREID_KV_CACHE_TOKENS."
    for field in fields_of(Settings):
        flags.add_field(parser, field)
    parser.add_argument("--ask", metavar="TEXT", help="Once ready, stream a reply to this.")
    parser.add_argument(
        "triton_arguments", nargs="*", metavar="-- TRITON_FLAG", help="Passed on to tritonserver."
    )


def serve(arguments: argparse.Namespace) -> int:
    settings = Settings.from_environment(**flags.given(arguments, Settings.__struct_fields__))
    need_server_extra("cryptography", *["starlette", "uvicorn"] * settings.gateway)
    from nereid.serving import supervisor

    log_to_stderr()
    if place := torchrun_place():
        follow.check_place(settings, place)
        if place.rank:
            follow.keep_following(settings, place.rank)
            return 0
    supervisor.serve(settings, arguments.triton_arguments, partial(_ask, arguments.ask))
    return 0


def tritonserver(arguments: list[str]) -> NoReturn:
    need_server_extra()
    from nereid.serving.tritonserver import tritonserver_command

    command, environment = tritonserver_command()
    os.execve(command[0], command + arguments, environment)


def need_server_extra(*further: str) -> None:
    for module in ("torch", "transformers", "psutil", *further):
        if importlib.util.find_spec(module) is None:
            raise StartupError(f"this needs {module}: install Nereid with its [server] extra")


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
