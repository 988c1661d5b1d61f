"""The flags that `nereid serve` gives Triton, and what the user's own mean for its clients."""

import argparse
from pathlib import Path

from cryptography import x509
from msgspec import structs

from nereid.errors import StartupError
from nereid.settings import Settings

# All of Triton's groups of routes and RPCs but health.
RESTRICTED_APIS = (
    "metadata,inference,shared-memory,model-config,model-repository,statistics,trace,logging"
)
_SWITCHES = (
    *("allow-grpc", "allow-sagemaker", "allow-vertex-ai", "log-info"),
    *("grpc-use-ssl", "grpc-use-ssl-mutual"),
)
_VALUES = ("grpc-address", "grpc-port", "grpc-server-cert", "grpc-server-key", "model-control-mode")
LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


class TritonFlags:
    def __init__(self, settings: Settings, passed: list[str]) -> None:
        self._settings = settings
        self.all = _default_flags(settings) + passed  # of a repeated flag, Triton takes the last
        self._given = given = _read(self.all)
        if given.allow_grpc is False:
            raise StartupError(
                "--allow-grpc=false: nereid serve watches Triton through gRPC. To keep that port "
                "private, pass --grpc-address=127.0.0.1"
            )
        if settings.api_key and (given.allow_sagemaker or given.allow_vertex_ai):
            raise StartupError("Triton's SageMaker and Vertex AI ports would not ask for --api-key")
        self._uses_tls = given.grpc_use_ssl or given.grpc_use_ssl_mutual
        self.is_verbose = given.log_info or given.log_verbose.lower() not in ("0", "false", "off")
        self.loads_on_request = given.model_control_mode.lower() == "explicit"
        self.has_fixed_models = given.model_control_mode.lower() == "none"

    @property
    def metadata(self) -> list[tuple[str, str]]:
        """The gRPC headers that open every restricted RPC, whether we or the user restricted it."""
        restrictions = self._given.grpc_restricted_protocol
        pairs = (restriction.partition(":")[2].partition("=") for restriction in restrictions)
        return [(f"triton-grpc-protocol-{name.lower()}", value) for name, _, value in pairs]

    def client_settings(self, certificate: Path) -> Settings:
        """The settings, with the way to this Triton filled in where the user gave none.

        Under TLS, `certificate` is a copy of the one that it serves.
        """
        given, settings = self._given, self._settings
        host = LOOPBACK_OF.get(given.grpc_address, given.grpc_address)
        found = {"triton_url": f"{host}:{given.grpc_port}"}
        if self._uses_tls:
            # Trusting the certificate itself works whoever signed it.
            found["triton_ca"] = str(certificate)
            found["triton_name"] = _certificate_name(certificate.read_bytes())
        if given.grpc_use_ssl_mutual:
            found["triton_cert"] = given.grpc_server_cert
            found["triton_cert_key"] = given.grpc_server_key
        unset = {name: value for name, value in found.items() if not getattr(settings, name)}
        return structs.replace(settings, **unset)

    def certificate(self) -> bytes:
        """Triton's TLS certificate, as its file is now. Empty without TLS."""
        if not self._uses_tls:
            return b""
        if not (self._given.grpc_server_cert and self._given.grpc_server_key):
            raise StartupError("Triton's TLS needs --grpc-server-cert and --grpc-server-key")
        try:
            return Path(self._given.grpc_server_cert).read_bytes()
        except OSError as cause:
            raise StartupError(f"cannot read {cause.filename}: {cause.strerror}") from None


def _default_flags(settings: Settings) -> list[str]:
    flags = [
        "--disable-auto-complete-config",
        "--model-control-mode=poll",
        "--repository-poll-secs=1",
        f"--http-address={settings.host}",
        f"--http-port={settings.http_port}",
        f"--grpc-address={settings.url_host}",
        f"--grpc-port={settings.grpc_port}",
        f"--metrics-address={settings.host}",
        f"--metrics-port={settings.metrics_port}",
        "--log-info=false",
        # A model sends from one thread. The usual 32 would take turns, each with cold caches.
        "--backend-config=python,thread-pool-size=2",
        # Past this time Triton exits under its own running threads, and may crash. Requests are
        # drained before it is told to stop, so the supervisor kills it well before then.
        "--exit-timeout-secs=60",
    ]
    if settings.api_key:
        restriction = f"{RESTRICTED_APIS}:authorization=Bearer {settings.api_key}"
        flags += [f"--http-restricted-api={restriction}"]
        flags += [f"--grpc-restricted-protocol={restriction}"]
    return flags


def _read(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("tritonserver", add_help=False)
    for name in _SWITCHES:
        parser.add_argument(f"--{name}", type=lambda text: text.lower() in ("true", "on", "1"))
    for name in _VALUES:
        parser.add_argument(f"--{name}")
    parser.add_argument("--log-verbose", default="0")
    parser.add_argument("--grpc-restricted-protocol", action="append", default=[])
    return parser.parse_known_args(flags)[0]


def _certificate_name(certificate: bytes) -> str:
    try:
        leaf = x509.load_pem_x509_certificates(certificate)[0]
    except ValueError:
        raise StartupError("--grpc-server-cert: the file holds no PEM certificate") from None
    names = [
        name.value
        for extension in leaf.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
        if isinstance(name, x509.DNSName | x509.IPAddress)
    ]
    common = [name.value for name in leaf.subject.get_attributes_for_oid(x509.OID_COMMON_NAME)]
    return str(next(iter([*names, *common]), "")).replace("*", "nereid")
