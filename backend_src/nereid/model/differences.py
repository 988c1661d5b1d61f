"""Tells in what two configs, or two descriptions of a decoder, differ."""

import math
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

import transformers
from torch import Tensor

from nereid.model.families.configs import make_config
from nereid.model.spec import DecoderSpec

# Endings of a config's keys that do not affect what a model computes here.
IGNORED_KEYS = (
    *("_version", "dtype", "_path", "_token_id", "dropout", "pdrop", "use_cache"),
    *("architectures", "auto_map", "initializer_range"),
)
NAMED_PARTS = ("rope", "norm", "routing", "shared")  # reported with their field: rope.amplitude


def spec_differences(served: DecoderSpec, new: DecoderSpec) -> list[str]:
    # Settings may have cut the context, and left out the layer for multi-token prediction.
    new = replace(new, context_length=served.context_length, mtp=served.mtp)
    return list(dict.fromkeys(_differences(served, new, "")))


def config_differences(served: dict[str, Any], new: dict[str, Any]) -> list[str]:
    served, new = _with_defaults(served), _with_defaults(new)
    return [key for key in sorted(served | new) if served.get(key) != new.get(key)]


def _with_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """A config with its defaults filled in, if that takes no code from the checkpoint."""
    if (kind := values.get("model_type", "")) in transformers.CONFIG_MAPPING:
        values = make_config(kind, {k: v for k, v in values.items() if k != "model_type"}).to_dict()
    return _without_ignored(values)


def _without_ignored(values: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if not str(key).endswith(IGNORED_KEYS)}
    return {k: _without_ignored(v) if isinstance(v, dict) else v for k, v in kept.items()}


def _differences(one: Any, other: Any, name: str) -> Iterator[str]:
    """The names of the innermost fields that differ. GGUF files hold their numbers as float32."""
    if isinstance(one, int | float) and isinstance(other, int | float):
        is_alike = math.isclose(one, other, rel_tol=1e-7)
    elif type(one) is not type(other) or (isinstance(one, tuple) and len(one) != len(other)):
        is_alike = False
    elif isinstance(one, Tensor):
        is_alike = one.shape == other.shape and one.allclose(other, rtol=1e-6, atol=0)
    elif isinstance(one, tuple):
        for pair in zip(one, other, strict=True):
            yield from _differences(*pair, name)
        return
    elif is_dataclass(one):
        for inner in (field.name for field in fields(one) if field.compare):
            path = f"{name}.{inner}" if name in NAMED_PARTS else inner
            yield from _differences(getattr(one, inner), getattr(other, inner), path)
        return
    else:
        is_alike = one == other
    if not is_alike:
        yield name
