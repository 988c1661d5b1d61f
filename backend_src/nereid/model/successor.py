"""Opens the weights of an update, and checks that they are for the model that is being served."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.checkpoint import (
    Checkpoint,
    have_same_tokens,
    open_checkpoint,
    open_weights,
    read_json,
)
from nereid.model.compat import make_config
from nereid.model.families import FAMILIES, family_spec
from nereid.model.loader import build_decoder
from nereid.model.spec import DecoderSpec
from nereid.model.weights import FLOATS, Stored, Weights

# Endings of a config's keys that do not affect what a model computes here.
IDLE_KEYS = (
    *("_version", "dtype", "_path", "_token_id", "dropout", "pdrop", "use_cache"),
    *("architectures", "auto_map", "initializer_range"),
)


@dataclass(frozen=True)
class Given(Stored):
    def read(self, *part: slice) -> Tensor:
        # Rounded on the host, as a file's would be.
        return super().read(*part).cpu()


class Successors:
    def __init__(self, served: Checkpoint) -> None:
        """Notes all that it needs now, since a trainer may write over the served folder."""
        self._served = replace(served, weights=Weights([]))
        self._others = {s.key for s in served.weights.unclaimed() if s.dtype not in FLOATS.values()}
        path, is_family = served.folder / "config.json", served.build is build_decoder
        self._config = _settled(read_json(path)) if path.exists() and not is_family else None

    def open(self, source: str | Mapping[str, Tensor]) -> Checkpoint:
        if isinstance(source, str):
            weights = open_weights(source, self._served)
            self.check_architecture(source)
        else:
            names, tensors = self._served.spec.names, [_given(*item) for item in source.items()]
            weights = Weights(tensors, names.prefix, names.ignored)
        for stored in weights.unclaimed():
            if stored.dtype not in FLOATS.values() and stored.key not in self._others:
                raise StartupError(
                    f"{stored.key} in {stored.path.name} is {stored.dtype}, not a plain float type"
                )
        return replace(self._served, weights=weights)

    def check_architecture(self, source: str) -> None:
        path = Path(source).expanduser()
        if path.suffix == ".gguf" and path.is_file():
            new_file = open_checkpoint(str(path))
            differences = self._differences(new_file.spec)
            if not have_same_tokens(new_file, self._served):
                differences.append("vocabulary")
        elif not (path := (path if path.is_dir() else path.parent) / "config.json").exists():
            return
        elif self._config:
            new, old = _settled(read_json(path)), self._config
            differences = [key for key in sorted(old | new) if old.get(key) != new.get(key)]
        elif (kind := (values := read_json(path)).pop("model_type", None)) in FAMILIES:
            differences = self._differences(family_spec(make_config(kind, values)))
        else:
            differences = ["model_type"]
        if differences:
            names = ", ".join(differences)
            raise StartupError(f"{path.name} describes another architecture: it differs in {names}")

    def _differences(self, new: DecoderSpec) -> list[str]:
        old = self._served.spec
        new = replace(new, context_length=old.context_length)  # a setting may have cut that
        return _differing_fields(old, new)


def _given(key: object, values: object) -> Stored:
    if not (isinstance(key, str) and isinstance(values, Tensor)):
        raise StartupError(f"{key!r} in the dict is not a tensor with a name")
    if values.is_meta or values.layout != torch.strided:
        raise StartupError(f"{key} in the dict is sparse, or has no values")
    return Given(Path("the dict"), key, tuple(values.shape), values.detach(), dtype=values.dtype)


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
