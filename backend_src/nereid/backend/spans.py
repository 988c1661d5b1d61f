"""OpenTelemetry spans, made from a `RequestTrace` once its request ends. A thread exports them.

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

from nereid.backend.request_trace import RequestTrace

# A collector that does not answer may hold up a model's unloading for this long.
CLOSING_SECONDS = 1


class SpanRecorder:
    def __init__(self, model: str) -> None:
        self._model, resource = model, Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "nereid"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("nereid")

    def record(self, request_trace: RequestTrace) -> str:
        """Emits a request's spans, and returns the trace id, or "" if it is not sampled."""
        epoch = time.time() - time.monotonic()

        def ns(moment: float) -> int:
            return int((epoch + moment) * 1e9)

        caller = TraceContextTextMapPropagator().extract({"traceparent": request_trace.traceparent})
        whole = self._tracer.start_span(
            "request", caller, trace.SpanKind.SERVER, start_time=ns(request_trace.arrival_time)
        )
        if not whole.is_recording():
            return ""
        whole.set_attributes(self._attributes(request_trace))
        if request_trace.outcome != "ok":
            whole.set_attribute("error.type", request_trace.outcome)
            whole.set_status(trace.StatusCode.ERROR)
        within = trace.set_span_in_context(whole)
        for name, start, end in _phases(request_trace):
            self._tracer.start_span(name, within, start_time=ns(start)).end(ns(end))
        whole.end(ns(request_trace.finished_time))
        return trace.format_trace_id(whole.get_span_context().trace_id)

    def close(self) -> None:
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(CLOSING_SECONDS)

    def _attributes(self, request_trace: RequestTrace) -> dict[str, str | int]:
        values: dict[str, str | int] = {
            "gen_ai.request.model": self._model,
            "gen_ai.usage.input_tokens": request_trace.prompt_tokens,
            "gen_ai.usage.output_tokens": request_trace.output_tokens,
            "nereid.request_id": request_trace.id,
            "nereid.priority": request_trace.priority,
            "nereid.cached_tokens": request_trace.cached_tokens,
        }
        if request_trace.details:
            values["nereid.drafted_tokens"] = request_trace.details.num_drafted_tokens
            values["nereid.accepted_tokens"] = request_trace.details.num_accepted_tokens
        return values


def _phases(request_trace: RequestTrace) -> list[tuple[str, float, float]]:
    """The name, start and end of each phase that the request reached. The last ends with it."""
    was_refused = request_trace.outcome in ("invalid_request", "overloaded")
    if was_refused and not request_trace.scheduled_time:
        return []
    starts = {
        "queue": request_trace.arrival_time,
        "prefill": request_trace.scheduled_time,
        "decode": request_trace.first_token_time,
    }
    starts = {name: start for name, start in starts.items() if start}
    ends = [*list(starts.values())[1:], request_trace.finished_time]
    return list(zip(starts, starts.values(), ends, strict=True))
