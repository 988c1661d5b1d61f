"""`nereid_lora_requests_info`, by which a router sends requests to where their adapter is.

It has the form that the Kubernetes Gateway API inference extension reads: the adapters are in the
labels, and the value is the time of the last change.
"""

import time

import triton_python_backend_utils as pb_utils

from nereid.engine.lora.adapter import LoraUsage

DESCRIPTION = "When the running and waiting LoRA adapters in the labels last changed"


class LoraGauge:
    """Keeps the gauge's one series up to date. A server without adapters has none."""

    def __init__(self) -> None:
        # Triton drops a series only along with the family object that made it, so each has its own.
        self._family: pb_utils.MetricFamily | None = None
        self._shown = LoraUsage()

    def show(self, usage: LoraUsage) -> None:
        if usage == self._shown or not usage.slots:
            return
        family = pb_utils.MetricFamily(
            "nereid_lora_requests_info", DESCRIPTION, pb_utils.MetricFamily.GAUGE
        )
        series = family.Metric(
            labels={
                "max_lora": str(usage.slots),
                "running_lora_adapters": ",".join(sorted(usage.running)),
                "waiting_lora_adapters": ",".join(sorted(usage.waiting)),
            }
        )
        series.set(time.time())
        self._family, self._shown = family, usage

    def hide(self) -> None:
        """Drops the series of an engine that has died. The next may report to another model."""
        self._family, self._shown = None, LoraUsage()
