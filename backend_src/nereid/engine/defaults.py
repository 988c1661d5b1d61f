"""The options that a request leaves unset, from generation_config.json and the settings."""

from dataclasses import dataclass
from typing import Any

from msgspec import structs

from nereid.declared import build
from nereid.errors import StartupError
from nereid.options import Options
from nereid.settings import Settings

# The keys of generation_config.json, and the options that they give a default.
CONFIG_KEYS = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop_words",
    "num_beams": "beam_width",
} | {
    name: name
    for name in (
        *("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
        *("repetition_penalty", "length_penalty", "early_stopping"),
    )
}
SETTINGS = ("speculation", "draft_length")


@dataclass(frozen=True)
class Defaults:
    options: Options
    samples: bool

    @classmethod
    def read(cls, generation_config: dict[str, Any], settings: Settings) -> "Defaults":
        values = {name: generation_config.get(key) for key, name in CONFIG_KEYS.items()}
        if values["temperature"] is None:
            values["temperature"] = 1.0
        if isinstance(values["stop_words"], str):
            values["stop_words"] = [values["stop_words"]]
        values["early_stopping"] = values["early_stopping"] is True  # it may be "never"
        values |= {name: getattr(settings, name) for name in SETTINGS}
        try:
            options = build(Options, values, StartupError)
        except StartupError as cause:
            raise StartupError(f"generation_config.json: {cause}") from None
        return cls(options, bool(generation_config.get("do_sample")))

    def complete(self, options: Options) -> Options:
        unset = {
            name: getattr(self.options, name)
            for name in (*CONFIG_KEYS.values(), *SETTINGS)
            if getattr(options, name) is None
        }
        # Narrowing the choice asks for sampling, even of a model that is greedy by default.
        narrows = any((options.top_k, options.min_p, options.epsilon_cutoff, options.eta_cutoff))
        narrows |= any(mass is not None and mass < 1 for mass in (options.top_p, options.typical_p))
        if "temperature" in unset and not (self.samples or options.do_sample or narrows):
            unset["temperature"] = 0.0
        return structs.replace(options, **unset)
