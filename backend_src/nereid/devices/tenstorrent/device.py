"""A mesh of Tenstorrent's chips."""

import logging
import os
import weakref
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from msgspec import structs

from nereid.devices.base import Device
from nereid.errors import StartupError
from nereid.settings import Settings, flag_for

log = logging.getLogger(__name__)

MAX_ROWS = 32
MESH_SIZES = (1, 2, 4, 8)
VISIBLE_CARDS = "TT_VISIBLE_DEVICES"
# The vendor's model decides these, or lacks them.
UNUSED_SETTINGS = (
    *("revision", "dtype", "kernels", "threads", "draft_model", "draft_length", "profile_steps"),
    *("max_buckets", "batch_bucket", "prefill_batch_bucket", "prompt_bucket"),
    *("quantize", "int8_activations", "kv_precision", "rules", "weights"),
)


class Tenstorrent(Device):
    kind = "tt"
    graph_modes = ("replay", "off")  # it calls its graphs traces
    splits_model_itself = True

    @classmethod
    def count(cls) -> int:
        """Counts cards. Asking ttnn for chips would claim them all before replicas chose theirs."""
        if find_spec("ttnn") is None:
            raise ModuleNotFoundError("No module named 'ttnn'")
        return len(_cards())

    def __init__(self, settings: Settings, index: int) -> None:
        _check_settings(settings)
        if settings.batch_size > MAX_ROWS:
            log.info("tt runs %d sequences at once, not %d", MAX_ROWS, settings.batch_size)
            settings = structs.replace(settings, max_batch_size=MAX_ROWS)
        super().__init__(settings, torch.device("cpu"))
        first = int(settings.device.partition(":")[2] or 0)
        if first or settings.replicas > 1:
            cards = _cards()[first:]
            share = len(cards) // settings.replicas
            os.environ[VISIBLE_CARDS] = ",".join(cards[(index - first) * share :][:share])

    @cached_property
    def mesh(self) -> Any:
        ttnn, chips = import_module("ttnn"), self.settings.tensor_parallel
        if chips > (seen := ttnn.get_num_devices()):
            raise StartupError(f"--tensor-parallel {chips}: its cards have {seen} chips")
        if chips > 1:
            ttnn.set_fabric_config(
                ttnn.FabricConfig.FABRIC_1D, ttnn.FabricReliabilityMode.STRICT_INIT
            )
        # A fixed region that is too small ends the warm-up, and the need varies by model and card.
        region = self.settings.trace_region_bytes if self.graphs == "replay" else 0
        mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, chips), trace_region_size=region)
        weakref.finalize(self, ttnn.close_mesh_device, mesh)
        return mesh

    def free_bytes(self) -> int:
        """The free memory of each chip."""
        dram = self._dram()
        return int(dram.num_banks * dram.total_bytes_free_per_bank)

    def used_bytes(self) -> int:
        dram = self._dram()
        return int(dram.num_banks * dram.total_bytes_allocated_per_bank)

    def _dram(self) -> Any:
        ttnn = import_module("ttnn")
        return ttnn.get_memory_view(self.mesh, ttnn.BufferType.DRAM)


def _cards() -> list[str]:
    if visible := os.getenv(VISIBLE_CARDS):
        return visible.split(",")
    return sorted((path.name for path in Path("/dev/tenstorrent").glob("[0-9]*")), key=int)


def _check_settings(settings: Settings) -> None:
    allowed = {name: (getattr(Settings(), name),) for name in UNUSED_SETTINGS}
    choices = {"speculation": ("auto", "off"), "shapes": ("auto", "static")}
    for name, values in (allowed | choices).items():
        if (value := getattr(settings, name)) not in values:
            raise StartupError(f"{flag_for(name)} {value}: it does not apply to tt")
    if settings.tensor_parallel not in MESH_SIZES:
        sizes = ", ".join(map(str, MESH_SIZES))
        raise StartupError(f"--tensor-parallel {settings.tensor_parallel}: tt has {sizes}")
