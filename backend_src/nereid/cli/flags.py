"""Flags made from declared fields, and those that several commands have."""

import argparse
import math
from collections.abc import Callable, Container, Iterable
from typing import Any

from msgspec import inspect

from nereid.declared import Field, fields_of
from nereid.settings import Settings, flag_for
from nereid_client import Tls
from nereid_client.wire import DEFAULT_URL

_PARSERS = {inspect.IntType: int, inspect.FloatType: float}
_TLS_FLAGS = {
    "ca_file": "Use TLS, and trust this PEM file.",
    "server_name": "The name that the server's certificate has, if not the address's.",
    "cert_file": "The client's certificate, for a server that asks.",
    "key_file": "Its private key.",
}


def add_field(parser: argparse._ActionsContainer, field: Field) -> argparse.Action:
    """Adds the flag for a declared field. Its value is None unless the flag is given."""
    how: dict[str, Any] = {"type": _PARSERS.get(type(field.item_type), str), "metavar": "VALUE"}
    if isinstance(field.type, inspect.BoolType):
        how = {"action": "store_true" if field.default is False else argparse.BooleanOptionalAction}
    elif isinstance(field.type, inspect.LiteralType):
        how = {"choices": [value for value in field.type.values if value]}
    elif isinstance(field.type, inspect.VarTupleType):
        how["action"] = "append"
    default = f" Default: {field.default}." if field.default else ""
    about = field.description + default
    return parser.add_argument(flag_for(field.name), default=None, help=about, **how)


def add_settings(parser: argparse.ArgumentParser, names: Container[str]) -> None:
    for field in fields_of(Settings):
        if field.name in names:
            add_field(parser, field)


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def add_connection(parser: argparse.ArgumentParser, other_urls: str = "") -> None:
    group = parser.add_argument_group("connection")
    about = f"gRPC address, with grpcs:// for TLS. {other_urls} Default: %(default)s."
    group.add_argument("--url", default=DEFAULT_URL, help=about)
    group.add_argument("--timeout", type=positive, metavar="SECONDS", help="For each request.")
    about = "Default: NEREID_API_KEY, which is safer, as other users can see a command line."
    group.add_argument("--api-key", metavar="KEY", help=about)
    for name, about in _TLS_FLAGS.items():
        group.add_argument(flag_for(f"tls_{name}"), metavar=name.split("_")[1].upper(), help=about)


def connection(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments for a `Client` or an `AsyncClient`, from the connection flags."""
    tls = {name: getattr(arguments, f"tls_{name}") for name in _TLS_FLAGS}
    return {
        "url": arguments.url,
        "api_key": arguments.api_key,
        "tls": Tls(**tls) if any(tls.values()) else None,
    }


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be a finite number above 0")
    return float(text)


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return count
