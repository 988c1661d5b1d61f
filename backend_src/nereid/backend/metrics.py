"""Nereid's metrics on Triton's endpoint. Models that declare the same one share its value.

Each change is a call into Triton's process, so counts gather here until `flush`.
"""

import os
from bisect import bisect_left
from collections import defaultdict

import triton_python_backend_utils as pb_utils
from msgspec import structs

from nereid.backend.lora_gauge import LoraGauge
from nereid.engine.outputs import KV_BLOCK_TOKENS, Stats
from nereid.serving.variables import RESTARTS_VARIABLE

DESCRIPTIONS = {
    "requests_total": "Requests that have ended, by outcome",
    "generated_tokens_total": "Tokens that the engine has generated and kept",
    "prompt_tokens_total": "Prompt tokens of the requests that have begun",
    "cached_tokens_total": "Prompt tokens found in the prefix cache",
    "drafted_tokens_total": "Draft tokens that were verified",
    "accepted_tokens_total": "Draft tokens that were right",
    "preemptions_total": "Times that a sequence gave way to a more urgent or an older one",
    "late_shapes_total": "Shapes that were compiled or captured after the warm-up",
    "images_encoded_total": "Images that went through the vision tower",
    "engine_restarts_total": "Times that the engine died and came back",
    "replica_restarts_total": "Times that a replica died",
    "log_lines_dropped_total": "Lines that were dropped because the log was not read",
    "engine_backlog_bytes": "Bytes that the engine has sent and the models have not read",
    "guide_bytes": "Bytes that the guides of open requests took when they were compiled",
    "triton_restarts": "Times that nereid serve has restarted Triton",
    "kernels_replaced": "Kernels or graphs that failed their check, and are not used",
    "requests_running": "Requests in the batch",
    "requests_waiting": "Requests in the queue, or waiting to join it",
    "kv_pages_used": "KV pages held by running requests",
    "kv_pages": "KV pages in the pool",
    "kv_usage_ratio": "The share of the KV pool that running requests hold, from 0 to 1",
    "kv_blocks": "Blocks of tokens that the KV pool can hold, in all of the model's layers",
    "kv_block_tokens": "Tokens in one of those blocks",
    "conversations_open": "Conversations whose history is kept",
    "weights_version": "The version of the weights that new requests get",
}
OUTCOMES = (
    *("ok", "invalid_request", "unknown_conversation", "overloaded"),
    *("deadline_exceeded", "cancelled", "unavailable", "internal"),
)
# Triton 2.51 has no histograms for Python models. Counters with a histogram's names and labels are
# the same series to Prometheus.
HISTOGRAMS = {
    "first_token_seconds": (
        "From a request's arrival to its first token",
        (0.01, 0.02, 0.04, 0.075, 0.15, 0.3, 0.5, 1, 2, 4, 8, 15, 30, 60, 120),
    ),
    "inter_token_seconds": (
        "From a token to the next of its sequence",
        (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.2, 0.4, 1, 2.5, 10),
    ),
}


class Metrics:
    """Declares the Prometheus metrics, and updates them. For one thread at a time."""

    def __init__(self) -> None:
        self._families: list[object] = []  # Triton drops the metrics of a family that is freed
        self._metrics: dict[tuple[str, str], pb_utils.Metric] = {}
        self.lora_gauge = LoraGauge()
        self._gauges: dict[str, float] = {}
        self._counts: dict[tuple[str, str], float] = defaultdict(float)
        self._observed = {name: [0] * (len(each[1]) + 1) for name, each in HISTOGRAMS.items()}
        for name, text in DESCRIPTIONS.items():
            label = ("outcome", OUTCOMES) if name == "requests_total" else ()
            self._declare(name, text, name.endswith("_total"), *label)
        for name, (text, bounds) in HISTOGRAMS.items():
            self._declare(f"{name}_bucket", text, True, "le", _bucket_labels(bounds))
            self._declare(f"{name}_sum", text, True)
            self._declare(f"{name}_count", text, True)
        self.record("triton_restarts", int(os.getenv(RESTARTS_VARIABLE) or 0))
        self.record("kv_block_tokens", KV_BLOCK_TOKENS)

    def report(self, stats: Stats) -> None:
        for name, value in structs.asdict(stats).items():
            self.record(name, value)
        self.record("kv_usage_ratio", stats.kv_pages_used / max(stats.kv_pages, 1))

    def record(self, name: str, value: float) -> None:
        """Adds to a `_total` counter, or sets a gauge, without waiting for `flush`."""
        if name.endswith("_total"):
            if value:
                self._metrics[name, ""].increment(value)
        elif self._gauges.get(name) != value:
            self._gauges[name] = value
            self._metrics[name, ""].set(value)

    def note_engine_gone(self) -> None:
        self.lora_gauge.hide()
        self._gauges.clear()
        held = ("kv_pages_used", "kv_usage_ratio", "guide_bytes")
        for name in ("requests_running", "requests_waiting", *held):
            self.record(name, 0)
        self._gauges.clear()  # the next engine may report to another model first

    def count_request(self, outcome: str, times: int = 1) -> None:
        self._counts["requests_total", outcome if outcome in OUTCOMES else "internal"] += times

    def observe(self, name: str, seconds: float, times: int = 1) -> None:
        self._observed[name][bisect_left(HISTOGRAMS[name][1], seconds)] += times
        self._counts[f"{name}_sum", ""] += seconds * times

    def flush(self) -> None:
        for name, observed in self._observed.items():
            count = sum(observed)
            self._counts[f"{name}_count", ""] += count
            # The widest bucket first, so that a scrape meanwhile finds none above a wider one.
            for index, label in reversed(list(enumerate(_bucket_labels(HISTOGRAMS[name][1])))):
                self._counts[f"{name}_bucket", label] += count
                count, observed[index] = count - observed[index], 0
        counts, self._counts = self._counts, defaultdict(float)
        for key, amount in counts.items():
            if amount:
                self._metrics[key].increment(amount)

    def _declare(
        self,
        name: str,
        text: str,
        is_counter: bool,
        label: str = "",
        values: tuple[str, ...] = ("",),
    ) -> None:
        kind = pb_utils.MetricFamily.COUNTER if is_counter else pb_utils.MetricFamily.GAUGE
        self._families.append(family := pb_utils.MetricFamily(f"nereid_{name}", text, kind))
        for value in values:
            self._metrics[name, value] = family.Metric(labels={label: value} if label else {})


def _bucket_labels(bounds: tuple[float, ...]) -> tuple[str, ...]:
    return (*(str(float(bound)) for bound in bounds), "+Inf")
