"""Decides how much room the model gets for LoRA adapters."""

from pathlib import Path

from nereid.engine.lora.catalog import LoraCatalog, blaming_adapter
from nereid.errors import StartupError
from nereid.model.checkpoint import Checkpoint
from nereid.model.lora.buffers import LoraCapacity, refusing_bad_files
from nereid.model.lora.peft_folder import read_adapter
from nereid.settings import Settings

LATER_RANK = 64  # of adapters that are loaded while serving, unless --max-lora-rank says


def lora_room(settings: Settings, checkpoint: Checkpoint) -> LoraCapacity | None:
    """Unless adapters may come later, only what those of `--lora` need."""
    if not settings.has_lora:
        return None
    checkpoint.require_family("LoRA")
    rank, modules = 0, set[str]()
    for name, adapter in LoraCatalog(settings).adapters.items():
        with blaming_adapter(name, StartupError), refusing_bad_files(adapter.path):
            found = read_adapter(Path(adapter.path), checkpoint.spec.names)
        rank = max(rank, *(module.rank for module in found.values()))
        modules |= found.keys()
    if settings.takes_later_loras:
        return LoraCapacity(settings.max_loras, settings.max_lora_rank or max(rank, LATER_RANK))
    return LoraCapacity(min(settings.max_loras, len(settings.lora)), rank, frozenset(modules))
