"""The channel to a server, and the key that each call carries."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from nereid_client.errors import InvalidRequest

KEY_VARIABLE = "NEREID_API_KEY"
# The key goes in both headers. Triton reads the second, and a proxy in front of it the first.
KEY_HEADERS = ("authorization", "triton-grpc-protocol-authorization")
LOCAL_HOSTS = ("localhost", "127.0.0.1", "[::1]", "0.0.0.0", "[::]")
CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # gRPC's default would leave a client waiting up to two minutes for a restarted server.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


@dataclass(frozen=True)
class Tls:
    """How to verify a server, and to prove who the client is. The files are PEM."""

    ca_file: str | Path | None = None  # unset: the usual roots
    server_name: str | None = None  # expected in the certificate, if not the address's host
    cert_file: str | Path | None = None  # the client's own, for a server that asks
    key_file: str | Path | None = None

    def credentials(self) -> Any:
        if bool(self.cert_file) != bool(self.key_file):
            raise InvalidRequest("tls: cert_file and key_file go together")
        files = (self.ca_file, self.key_file, self.cert_file)
        try:
            contents = [Path(file).read_bytes() if file else None for file in files]
        except OSError as cause:
            raise InvalidRequest(f"tls: cannot read {cause.filename}: {cause.strerror}") from None
        return grpc.ssl_channel_credentials(*contents)


def address_of(url: str) -> str:
    return url.removeprefix("grpc://").removeprefix("grpcs://")


def open_channel(api: Any, url: str, credentials: Any, tls: Tls | None) -> Any:
    """Opens a plain or a TLS channel. `api` is the module grpc or grpc.aio."""
    address, options = address_of(url), [*CHANNEL_OPTIONS]
    if address.rpartition(":")[0] in LOCAL_HOSTS:
        options.append(("grpc.enable_http_proxy", 0))  # a proxy would take it for its own host
    if not (credentials or tls or url.startswith("grpcs://")):
        return api.insecure_channel(address, options)
    tls = tls or Tls()
    if tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    return api.secure_channel(address, credentials or tls.credentials(), options)


def key_headers(api_key: str | None) -> tuple[tuple[str, str], ...]:
    """The headers that carry the API key. None reads the environment, and "" sends no key."""
    key = os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key
    if not (key.isascii() and key.isprintable()):
        raise InvalidRequest("api_key: a header can hold only printable ASCII")
    return tuple((name, f"Bearer {key}") for name in KEY_HEADERS if key)
