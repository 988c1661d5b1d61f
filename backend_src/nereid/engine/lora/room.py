"""Decides how much room the model gets for LoRA adapters."""

from pathlib import Path

from nereid.engine.lora.catalog import LoraCatalog, blaming_adapter
from nereid.errors import StartupError
from nereid.model.checkpoint import Checkpoint
from nereid.model.lora.buffers import LoraCapacity, refusing_bad_files
from nereid.model.lora.peft_folder import read_adapter
from nereid.settings import Settings

LATER_RANK = 64  # the default of --max-lora-rank, if adapters may be loaded while serving


def lora_room(settings: Settings, checkpoint: Checkpoint) -> LoraCapacity | None:
    """Gives room for any adapter if some may be loaded later, and else only for `--lora`'s."""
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
