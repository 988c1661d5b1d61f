"""OpenTelemetry spans, made from a request's trail once it has ended. A thread exports them.

This module is imported only when tracing is on.
"""

import threading
import time

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from nereid.backend.trail import Trail

# A collector that does not answer may hold up a model's unloading for this long.
CLOSING_SECONDS = 1


class Spans:
    def __init__(self, model: str) -> None:
        self._model, resource = model, Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "nereid"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("nereid")

    def record(self, trail: Trail) -> str:
        """Gives the trace's id, or nothing if it is not sampled."""
        epoch = time.time() - time.monotonic()

        def ns(moment: float) -> int:
            return int((epoch + moment) * 1e9)

        caller = TraceContextTextMapPropagator().extract({"traceparent": trail.traceparent})
        whole = self._tracer.start_span(
            "request", caller, trace.SpanKind.SERVER, start_time=ns(trail.arrived)
        )
        if not whole.is_recording():
            return ""
        whole.set_attributes(self._attributes(trail))
        if trail.outcome != "ok":
            whole.set_attribute("error.type", trail.outcome)
            whole.set_status(trace.StatusCode.ERROR)
        within = trace.set_span_in_context(whole)
        for name, start, end in _phases(trail):
            self._tracer.start_span(name, within, start_time=ns(start)).end(ns(end))
        whole.end(ns(trail.ended))
        return trace.format_trace_id(whole.get_span_context().trace_id)

    def close(self) -> None:
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(CLOSING_SECONDS)

    def _attributes(self, trail: Trail) -> dict[str, str | int]:
        values: dict[str, str | int] = {
            "gen_ai.request.model": self._model,
            "gen_ai.usage.input_tokens": trail.prompt_tokens,
            "gen_ai.usage.output_tokens": trail.output_tokens,
            "nereid.request_id": trail.id,
            "nereid.priority": trail.priority,
            "nereid.cached_tokens": trail.cached_tokens,
        }
        if trail.details:
            values["nereid.drafted_tokens"] = trail.details.num_drafted_tokens
            values["nereid.accepted_tokens"] = trail.details.num_accepted_tokens
        return values


def _phases(trail: Trail) -> list[tuple[str, float, float]]:
    """Those that it reached. The last of them ends when the request does."""
    if not trail.began and trail.outcome in ("invalid_request", "overloaded"):
        return []
    starts = {"queue": trail.arrived, "prefill": trail.began, "decode": trail.first_token}
    starts = {name: start for name, start in starts.items() if start}
    return list(
        zip(starts, starts.values(), [*list(starts.values())[1:], trail.ended], strict=True)
    )
