"""`nereid serve` and `nereid tritonserver`."""

import argparse
import logging
import os
import sys
from functools import partial
from typing import NoReturn

from msgspec import structs

from nereid.cli import extras, follow
from nereid.cli.generate import print_reply
from nereid.errors import StartupError
from nereid.gateway.model import tls_of
from nereid.logs import log_to_stderr
from nereid.processes import torchrun_place
from nereid.settings import Settings, variable_for
from nereid_client import Client, InvalidRequest, NereidError

log = logging.getLogger(__name__)


def settings_of(arguments: argparse.Namespace) -> Settings:
    given = {k: v for k, v in vars(arguments).items() if k in Settings.__struct_fields__}
    settings = Settings.from_environment(**given)
    unset = [
        n for n in settings.__struct_fields__ if n not in given and not os.getenv(variable_for(n))
    ]
    if "model" in unset and given.get("model_alias"):
        raise StartupError(
            "no model is given, only names for one. Put it first, as in: "
            "nereid serve MODEL --served-model-name NAME"
        )
    # vLLM's usual --port, 8000, is Triton's too. Triton then takes the gateway's default.
    for name in ("http_port", "grpc_port", "metrics_port"):
        if settings.gateway and name in unset and getattr(settings, name) == settings.api_port:
            return structs.replace(settings, **{name: Settings().api_port})
    return settings


def serve(arguments: argparse.Namespace) -> int:
    settings = settings_of(arguments)
    extras.require("server", *extras.ENGINE, "cryptography", *extras.GATEWAY * settings.gateway)
    from nereid.serving import supervisor

    if settings.gateway:
        _check_gateway_settings(settings)
    log_to_stderr()
    for remark in arguments.remarks:
        log.info("%s", remark)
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


def _check_gateway_settings(settings: Settings) -> None:
    """Raises now for what the gateway would refuse, which would show only after the model loads."""
    from nereid.gateway.origins import parse_origins

    parse_origins(settings.allowed_origins)
    if settings.image_hosts:  # or else the supervisor need not import aiohttp
        from nereid.gateway.images import parse_hosts

        parse_hosts(settings.image_hosts)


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
