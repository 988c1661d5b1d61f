"""Which LoRA adapters a server has loaded, for whichever engine or router it starts next."""

import logging

import msgspec
from msgspec import structs

from nereid.engine.lora.adapter import LoraAdapter
from nereid.engine.lora.catalog import LoraCatalog
from nereid.serving import protocol
from nereid.serving.weights_record import WeightsRecord, write_atomically
from nereid.settings import Settings

log = logging.getLogger(__name__)


class LoraRecord:
    def __init__(self, weights: WeightsRecord, catalog: LoraCatalog) -> None:
        """Gives the catalog the recorded adapters, if any change has been made."""
        self._weights, self._catalog = weights, catalog
        if (recorded := _read(weights)) is not None:
            catalog.replace_all(recorded)

    def apply(self, change: protocol.ChangeLora) -> None:
        """Records the change and then makes it, or raises and does neither."""
        if change.adapter:
            adapters = self._catalog.with_added(change.adapter, change.replaces)
        else:
            adapters = self._catalog.without(change.name)
        self._weights.prepare()
        write_atomically(self._weights.lora_path, msgspec.json.encode(adapters))
        self._catalog.replace_all(adapters)
        log.info("%s LoRA adapter %s", "loaded" if change.adapter else "unloaded", change.name)


def with_recorded_loras(settings: Settings, weights: WeightsRecord) -> Settings:
    """Replaces `--lora` with the recorded adapters, as an unloaded one's files may be gone."""
    if (recorded := _read(weights)) is None:
        return settings
    readable = (f"{each.name}={each.path}" for each in recorded if each.is_unchanged)
    return structs.replace(settings, lora=tuple(readable))


def _read(weights: WeightsRecord) -> list[LoraAdapter] | None:
    if not weights.lora_path.exists():
        return None
    return msgspec.json.decode(weights.lora_path.read_bytes(), type=list[LoraAdapter])
