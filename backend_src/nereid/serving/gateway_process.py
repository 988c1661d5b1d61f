"""The gateway, as a part of `nereid serve`."""

import os
import ssl
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from nereid.errors import StartupError
from nereid.serving.supervised_process import SupervisedProcess
from nereid.serving.triton_process import TritonProcess
from nereid.settings import Settings


class GatewayProcess(SupervisedProcess):
    name = "the gateway"

    def __init__(self, settings: Settings, triton: TritonProcess) -> None:
        super().__init__(settings)
        self._triton, self._trusted = triton, b""
        # Only to ask our own child whether it lives, so its certificate does not matter.
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE
        try:
            if settings.api_cert:  # now, not after the model has loaded
                self._tls.load_cert_chain(settings.api_cert, settings.api_cert_key, password="")
        except OSError as cause:
            reason = "not a PEM pair" if isinstance(cause, ssl.SSLError) else cause.strerror
            raise StartupError(f"cannot use --api-cert and --api-cert-key: {reason}") from None

    def command(self) -> tuple[list[str], dict[str, str]]:
        self._trusted = self._triton.certificate
        environment = os.environ | self._triton.client_settings.as_environment()
        return [sys.executable, "-P", "-m", "nereid.gateway"], environment

    def check(self) -> str | None:
        is_renewed = self._triton.certificate != self._trusted
        return "tritonserver has come back with another certificate" if is_renewed else None

    def responds(self) -> bool:
        """Whether OPTIONS gets any status. A GET would blame the gateway for Triton's faults."""
        address, timeout = (self.settings.host, self.settings.api_port), self.settings.stall_seconds
        connection = HTTPConnection(*address, timeout=timeout)
        if self.settings.api_cert:
            connection = HTTPSConnection(*address, timeout=timeout, context=self._tls)
        with suppress(OSError, HTTPException), closing(connection):
            connection.request("OPTIONS", "/health")
            connection.getresponse().read()
            return True
        return False
