"""Tells operators of a model's requests: in metrics, in the log, and in traces."""

import json
import logging
import time
from typing import Any

from nereid.backend.metrics import Metrics
from nereid.backend.tracing import is_tracing_on
from nereid.backend.trail import Trail
from nereid.engine.outputs import Output
from nereid.errors import NereidError
from nereid.serving import protocol
from nereid.settings import Settings

log = logging.getLogger(__name__)


class Journal:
    """For one thread at a time. Nothing shows until `flush`."""

    def __init__(self, settings: Settings) -> None:
        self.metrics = Metrics()
        self._logged = settings.log_requests
        self._ended: list[Trail] = []
        self._spans = None
        if is_tracing_on():
            from nereid.backend.spans import Spans

            self._spans = Spans(settings.model)

    def hear(self, trail: Trail, output: Output, now: float) -> None:
        if count := len(output.ids):
            if not trail.first_token:
                trail.first_token = now
                self.metrics.observe("first_token_seconds", now - trail.arrived)
            elif last := trail.last_tokens.get(output.index):
                # The tokens of an accepted draft come together, and share the wait.
                self.metrics.observe("inter_token_seconds", (now - last) / count, count)
            trail.last_tokens[output.index] = now
            trail.output_tokens += count
        trail.cached_tokens = output.cached_tokens or trail.cached_tokens
        if output.error:
            trail.note_error(output.error_code, output.error)
        if output.is_last:
            trail.ended, trail.details = now, output.details
            self._ended.append(trail)

    def refuse(self, request: Any, error: NereidError) -> None:
        """For a model with no pump. It shows at once."""
        trail = Trail.of(request, protocol.new_id())
        self.hear(trail, Output.failure(trail.id, error), time.monotonic())
        self.flush()

    def flush(self) -> None:
        ended, self._ended = self._ended, []
        for trail in ended:
            self.metrics.count_request(trail.outcome)
            trace_id = self._spans.record(trail) if self._spans else ""
            if self._logged == "all" or (self._logged == "failed" and trail.outcome != "ok"):
                log.info("%s", _line(trail, trace_id))
        self.metrics.flush()

    def close(self) -> None:
        self.flush()
        if self._spans:
            self._spans.close()


def _line(trail: Trail, trace_id: str) -> str:
    def ms(moment: float) -> int | None:
        return round(1000 * (moment - trail.arrived)) if moment else None

    fields = {
        # Quoted and escaped to ASCII, so that a caller's id cannot forge a line or a field.
        "request": json.dumps(trail.id),
        "outcome": trail.outcome,
        "input": trail.bad_input or None,
        "priority": trail.priority or None,
        "prompt_tokens": trail.prompt_tokens,
        "cached_tokens": trail.cached_tokens,
        "output_tokens": trail.output_tokens,
        "queue_ms": ms(trail.began),
        "first_token_ms": ms(trail.first_token),
        "total_ms": ms(trail.ended),
        "trace": trace_id or None,
    }
    return " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
