"""The LoRA adapters that requests may name."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nereid.engine.lora.adapter import FILES, LoraAdapter
from nereid.errors import InvalidRequest, NereidError, StartupError
from nereid.model.hub import fetch
from nereid.settings import MAX_LORAS, Settings, lora_name_fault


class LoraCatalog:
    def __init__(self, settings: Settings) -> None:
        """Finds or downloads the adapters of `--lora`."""
        self._settings = settings
        self.adapters: dict[str, LoraAdapter] = {}  # a change makes a new dict
        for name, source in settings.lora_sources.items():
            with blaming_adapter(name, StartupError):
                self.adapters[name] = LoraAdapter.of(name, fetch(source, None, FILES))

    def find(self, name: str) -> LoraAdapter:
        if name not in self.adapters:
            raise InvalidRequest(f"lora_name: this server has no adapter {name!r:.200}")
        return self.adapters[name]

    def replace_all(self, adapters: Iterable[LoraAdapter]) -> None:
        self.adapters = {adapter.name: adapter for adapter in adapters}

    def with_added(self, adapter: LoraAdapter, replaces: bool) -> list[LoraAdapter]:
        """Checks that the adapter may be added, and gives the new list. Nothing is changed."""
        if fault := lora_name_fault(adapter.name, self._settings):
            raise InvalidRequest(f"lora_name: {fault}")
        if adapter.name in self.adapters and not replaces:
            raise InvalidRequest(
                f"lora_name: {adapter.name!r} is already loaded; unload it, or set load_inplace"
            )
        if len(adapters := self.adapters | {adapter.name: adapter}) > MAX_LORAS:
            raise InvalidRequest(f"lora_name: {MAX_LORAS} adapters are loaded, which is the limit")
        return list(adapters.values())

    def without(self, name: str) -> list[LoraAdapter]:
        unloaded = self.find(name)
        return [adapter for adapter in self.adapters.values() if adapter is not unloaded]


@contextmanager
def blaming_adapter(name: str, kind: type[NereidError] = InvalidRequest) -> Iterator[None]:
    try:
        yield
    except (StartupError, InvalidRequest) as cause:
        raise kind(f"cannot load LoRA adapter {name!r:.200}: {cause}") from cause
