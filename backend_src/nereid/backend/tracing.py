"""Whether the standard OTEL_* variables ask for traces. The SDK reads the rest of them itself."""

import logging
import os

log = logging.getLogger(__name__)


def is_tracing_on() -> bool:
    def setting(name: str) -> str:
        return os.getenv(f"OTEL_{name}", "").strip().lower()

    def of_exporter(name: str) -> str:
        return setting(f"EXPORTER_OTLP_TRACES_{name}") or setting(f"EXPORTER_OTLP_{name}")

    exporter = setting("TRACES_EXPORTER") or ("otlp" if of_exporter("ENDPOINT") else "none")
    if exporter == "none" or setting("SDK_DISABLED") == "true":
        return False
    # A cluster may set these variables for everything it runs, so an unsupported value only warns.
    if "otlp" not in exporter.split(",") or of_exporter("PROTOCOL") not in ("", "http/protobuf"):
        log.warning("tracing is off: the only exporter is otlp, with the protocol http/protobuf")
        return False
    return True
