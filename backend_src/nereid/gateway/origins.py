"""Which web pages may call the gateway. Only a browser sends `Origin`."""

import ipaddress
import re

import msgspec
from starlette.datastructures import URL, Headers
from starlette.types import Scope

from nereid.errors import StartupError
from nereid.gateway.api_error import ApiError

ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s*]+")


def parse_origins(text: str | None) -> list[str]:
    """Reads one origin, several with commas, or a JSON list of them."""
    text = (text or "").strip()
    try:
        given = msgspec.json.decode(text, type=list[str]) if text[:1] == "[" else text.split(",")
    except msgspec.DecodeError as cause:
        raise StartupError(f"allowed_origins: {cause}") from None
    origins = [each.strip().lower().removesuffix("/") for each in given if each.strip()]
    for origin in origins:
        if not ORIGIN.fullmatch(origin):
            raise StartupError(
                f"allowed_origins: {origin!r:.80} is neither * nor like https://chat.example.com"
            )
    return origins


def check_origin(scope: Scope, allowed: list[str], has_key: bool) -> None:
    """CORS alone would not do: it hides the answer from a page, but lets the request run."""
    headers = Headers(scope=scope)
    origin = headers.get("origin")
    if origin is None or origin in allowed or "*" in allowed:
        return
    # A page can make its own name resolve to this server. It cannot do so for an address.
    if origin.partition("://")[2] == headers.get("host") and (has_key or _is_address(origin)):
        return
    raise ApiError(
        f"web pages of {origin!r:.200} may not call this server; see --allowed-origins",
        403,
        "origin_not_allowed",
    )


def _is_address(origin: str) -> bool:
    try:
        host = URL(origin).hostname or ""
        return host == "localhost" or bool(ipaddress.ip_address(host))
    except ValueError:
        return False
