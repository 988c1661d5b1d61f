"""Nereid's metrics on Triton's endpoint. Models that declare the same one share its value."""

import triton_python_backend_utils as pb_utils
from msgspec import structs

from nereid.engine.outputs import Stats

DESCRIPTIONS = {
    "generated_tokens_total": "Tokens that the engine has generated and kept",
    "cached_tokens_total": "Prompt tokens found in the prefix cache",
    "drafted_tokens_total": "Draft tokens that were verified",
    "accepted_tokens_total": "Draft tokens that were right",
    "preemptions_total": "Times that a request gave up its KV pages to an older one",
    "late_shapes_total": "Shapes that were compiled or captured after the warm-up",
    "requests_running": "Requests in the batch",
    "requests_waiting": "Requests in the queue",
    "kv_pages_used": "KV pages held by running requests",
    "kv_pages": "KV pages in the pool",
    "conversations_open": "Conversations whose history is kept",
    "weights_version": "The version of the weights that new requests get",
}


class Metrics:
    def __init__(self) -> None:
        kinds = {True: pb_utils.MetricFamily.COUNTER, False: pb_utils.MetricFamily.GAUGE}
        self._families = {
            name: pb_utils.MetricFamily(f"nereid_{name}", text, kinds[name.endswith("_total")])
            for name, text in DESCRIPTIONS.items()
        }
        self._metrics = {name: family.Metric(labels={}) for name, family in self._families.items()}

    def report(self, stats: Stats) -> None:
        for name, value in structs.asdict(stats).items():
            self.record(name, value)

    def record(self, name: str, value: int) -> None:
        """Adds to a total, or sets any other metric."""
        if not name.endswith("_total"):
            self._metrics[name].set(value)
        elif value:
            self._metrics[name].increment(value)
