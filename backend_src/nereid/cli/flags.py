"""Flags made from declared fields, and other pieces that commands share."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import inspect

from nereid.declared import Field
from nereid.settings import flag_for
from nereid_client.wire import DEFAULT_URL

_PARSERS = {inspect.IntType: int, inspect.FloatType: float}


def add_field(parser: argparse.ArgumentParser, field: Field) -> None:
    """The value is None unless the flag is given."""
    how: dict[str, Any] = {"type": _PARSERS.get(type(field.item_type), str), "metavar": "VALUE"}
    if isinstance(field.type, inspect.BoolType):
        how = {"action": "store_true" if field.default is False else argparse.BooleanOptionalAction}
    elif isinstance(field.type, inspect.LiteralType):
        how = {"choices": [value for value in field.type.values if value]}
    elif isinstance(field.type, inspect.VarTupleType):
        how["action"] = "append"
    default = f" Default: {field.default}." if field.default else ""
    parser.add_argument(flag_for(field.name), default=None, help=field.description + default, **how)


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def add_connection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default=DEFAULT_URL, help="gRPC address. Default: %(default)s.")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="For each request.")


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return count
