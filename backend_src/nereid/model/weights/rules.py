"""Reads `--rules`: precisions and devices, by module."""

import re
import tomllib
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from nereid.errors import StartupError
from nereid.settings import user_path

RulePrecision = Literal["full", "int8", "int4", "fp8"]
Pattern = Annotated[str, Meta(min_length=1)]


class RuleTable(Struct, forbid_unknown_fields=True):
    modules: Pattern | Annotated[list[Pattern], Meta(min_length=1)]
    layers: int | str | Annotated[list[int | str], Meta(min_length=1)] | None = None
    precision: RulePrecision | None = None
    device: str | None = None
    prefill_device: str | None = None
    decode_device: str | None = None


class RulesFile(Struct, forbid_unknown_fields=True):
    rule: list[dict[str, object]]


@dataclass(frozen=True)
class PlacementRule:
    title: str  # for errors
    patterns: tuple[str, ...]
    layers: tuple[range, ...]  # none for all
    precision: RulePrecision | None
    devices: tuple[str, str] | None  # for prefill, and for decoding

    def matches(self, module: str) -> bool:
        layer = layer_of(module)
        is_chosen = layer is not None and any(layer in each for each in self.layers)
        is_chosen &= "mtp" not in module.split(".")  # which numbers its own layers from 0
        either = "|".join(".*".join(map(re.escape, each.split("*"))) for each in self.patterns)
        return (is_chosen or not self.layers) and bool(
            re.search(rf"(^|\.)({either})(\.|$)", module)
        )


def layer_of(module: str) -> int | None:
    return next((int(part) for part in module.split(".") if part.isdigit()), None)


def read_rules(path: str) -> list[PlacementRule]:
    title = f"--rules {path}"
    try:
        text = user_path(path).read_text("utf-8-sig")
        tables, rules = msgspec.convert(tomllib.loads(text), RulesFile).rule, []
        for number, table in enumerate(tables, 1):
            title = f"--rules {path}, rule {number}"
            rules.append(_rule(title, msgspec.convert(table, RuleTable)))
    except OSError as cause:
        raise StartupError(f"{title}: {cause.strerror}") from None
    except UnicodeError:
        raise StartupError(f"{title}: it is not UTF-8") from None
    except (ValueError, RuntimeError, msgspec.ValidationError) as cause:
        raise StartupError(f"{title}: {str(cause).replace('$.', '')}") from None
    return rules


def _rule(title: str, written: RuleTable) -> PlacementRule:
    prefill, decode = written.prefill_device, written.decode_device
    if written.device is not None and prefill is decode is None:
        prefill = decode = written.device
    elif written.device is not None or (prefill is None) != (decode is None):
        raise ValueError("give either a device, or both a prefill_device and a decode_device")
    devices = None if prefill is None or decode is None else (prefill, decode)
    if not (devices or written.precision):
        raise ValueError("it has neither a precision nor a device")
    patterns = [written.modules] if isinstance(written.modules, str) else written.modules
    return PlacementRule(
        title, tuple(patterns), _ranges(written.layers), written.precision, devices
    )


def _ranges(layers: int | str | list[int | str] | None) -> tuple[range, ...]:
    if layers is None:
        return ()
    ranges = []
    for item in ",".join(map(str, layers if isinstance(layers, list) else [layers])).split(","):
        found = re.fullmatch(r" *(\d+)(?:-(\d+))? *", item)
        if not (found and (own := range(int(found[1]), int(found[2] or found[1]) + 1))):
            raise ValueError(f'layers has "{item}", which is not like 3 or "0-7"')
        ranges.append(own)
    return tuple(ranges)
