"""Tells in what two configs, or two descriptions of a decoder, differ."""

import math
from dataclasses import fields, is_dataclass, replace
from typing import Any

import transformers
from torch import Tensor

from nereid.model.compat import make_config
from nereid.model.spec import DecoderSpec

# Endings of a config's keys that do not affect what a model computes here.
IDLE_KEYS = (
    *("_version", "dtype", "_path", "_token_id", "dropout", "pdrop", "use_cache"),
    *("architectures", "auto_map", "initializer_range"),
)


def spec_differences(served: DecoderSpec, new: DecoderSpec) -> list[str]:
    # A setting may have cut the context.
    return _differing_fields(served, replace(new, context_length=served.context_length))


def config_differences(served: dict[str, Any], new: dict[str, Any]) -> list[str]:
    served, new = _settled(served), _settled(new)
    return [key for key in sorted(served | new) if served.get(key) != new.get(key)]


def _settled(values: dict[str, Any]) -> dict[str, Any]:
    """With defaults filled in, if that takes no code from the checkpoint."""
    if (kind := values.get("model_type", "")) in transformers.CONFIG_MAPPING:
        values = make_config(kind, {k: v for k, v in values.items() if k != "model_type"}).to_dict()
    return _without_idle(values)


def _without_idle(values: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if not str(key).endswith(IDLE_KEYS)}
    return {k: _without_idle(v) if isinstance(v, dict) else v for k, v in kept.items()}


def _differing_fields(one: Any, other: Any) -> list[str]:
    names = [field.name for field in fields(one)]
    return [name for name in names if not _alike(getattr(one, name), getattr(other, name))]


def _alike(one: Any, other: Any) -> bool:
    """GGUF files hold their numbers as float32."""
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-7)
    if type(one) is not type(other):
        return False
    if isinstance(one, Tensor):
        return one.shape == other.shape and one.allclose(other, rtol=1e-6, atol=0)
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_alike, one, other))
    return not _differing_fields(one, other) if is_dataclass(one) else bool(one == other)
