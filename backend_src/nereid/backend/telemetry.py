"""Reports a model's requests to operators: as metrics, log lines and OpenTelemetry spans."""

import json
import logging
import time

from nereid.backend.metrics import Metrics
from nereid.backend.request_trace import RequestTrace
from nereid.backend.tracing import is_tracing_on
from nereid.engine.outputs import Output
from nereid.settings import Settings

log = logging.getLogger(__name__)


class RequestTelemetry:
    """Buffers what is recorded, and publishes it at `flush`. For one thread at a time."""

    def __init__(self, settings: Settings) -> None:
        self.metrics = Metrics()
        self._logged = settings.log_requests
        self._ended: list[RequestTrace] = []
        self._spans = None
        if is_tracing_on():
            from nereid.backend.spans import SpanRecorder

            self._spans = SpanRecorder(settings.model)

    def record_output(self, trace: RequestTrace, output: Output, now: float) -> None:
        if count := len(output.ids):
            if not trace.first_token_time:
                trace.first_token_time = now
                self.metrics.observe("first_token_seconds", now - trace.arrival_time)
            elif last := trace.last_token_times.get(output.index):
                # The tokens of an accepted draft come together, and share the wait.
                self.metrics.observe("inter_token_seconds", (now - last) / count, count)
            trace.last_token_times[output.index] = now
            trace.output_tokens += count
        trace.cached_tokens = output.cached_tokens or trace.cached_tokens
        if output.is_last:
            trace.finished_time, trace.details = now, output.details

    def record_end(self, trace: RequestTrace) -> None:
        """Call once for a request, when it is known whether its last response was sent."""
        trace.finished_time = trace.finished_time or time.monotonic()
        self._ended.append(trace)

    def flush(self) -> None:
        ended, self._ended = self._ended, []
        for trace in ended:
            self.metrics.count_request(trace.outcome)
            trace_id = self._spans.record(trace) if self._spans else ""
            if self._logged == "all" or (self._logged == "failed" and trace.outcome != "ok"):
                log.info("%s", _line(trace, trace_id))
        self.metrics.flush()

    def close(self) -> None:
        self.flush()
        if self._spans:
            self._spans.close()


def _line(trace: RequestTrace, trace_id: str) -> str:
    def ms(moment: float) -> int | None:
        return round(1000 * (moment - trace.arrival_time)) if moment else None

    fields = {
        # Quoted and escaped to ASCII, so that a caller's id cannot forge a line or a field.
        "request": json.dumps(trace.id),
        "outcome": trace.outcome,
        "input": trace.bad_input or None,
        "priority": trace.priority or None,
        "prompt_tokens": trace.prompt_tokens,
        "cached_tokens": trace.cached_tokens,
        "output_tokens": trace.output_tokens,
        "queue_ms": ms(trace.scheduled_time),
        "first_token_ms": ms(trace.first_token_time),
        "total_ms": ms(trace.finished_time),
        "trace": trace_id or None,
    }
    return " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
