"""Reads a `quantization_config`, and refuses what cannot be served before weights are fetched.

The tensors themselves tell which modules are quantized and how, so ignore lists and overrides for
single modules need no matching against names. A `Scheme` has only what the tensors leave open.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from nereid.errors import StartupError
from nereid.model.files import read_json

Values = dict[str, Any]


@dataclass(frozen=True)
class Scheme:
    packing: Literal["rows", "gptq", "awq", "mxfp4"]  # `rows` has a row of codes for each output
    lowers_zeros: bool = False  # zero points are stored less 1, as in GPTQ's first format
    bits: tuple[int, ...] = ()  # every width of codes that the config names
    spans: tuple[int, ...] = ()  # and every size of a group, or of a block's side


AUTO_ROUND_PACKINGS = {
    "auto_round": Scheme("gptq"),
    "auto_round:gptqmodel": Scheme("gptq"),
    "auto_round:auto_gptq": Scheme("gptq", lowers_zeros=True),
    "auto_round:gptq": Scheme("gptq", lowers_zeros=True),
    "auto_round:auto_awq": Scheme("awq"),
    "auto_round:awq": Scheme("awq"),
    "auto_round:llm_compressor": Scheme("rows"),
}
COMPRESSED_FORMATS = [
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "mxfp8")),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
]


def take_scheme(config: Values, folder: Path) -> Scheme | None:
    """Reads the quantization scheme, and removes it from the values of the folder's config.json."""
    holders = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    keys = "quantization_config", "compression_config"
    given = next(filter(None, [each.pop(key, None) for each in holders for key in keys]), None)
    if not given and (older := folder / "quantize_config.json").exists():
        given = {"quant_method": "gptq"} | read_json(older)
    if not given and (folder / "hf_quant_config.json").exists():
        given = {"quant_method": "modelopt"}
    if not given:
        return None
    if not isinstance(given, dict):
        raise StartupError("the quantization_config in config.json is not an object")
    method = _choice(given, "quant_method", METHODS)
    bits = _numbers(given, ("bits", "num_bits"))
    spans = _numbers(given, ("group_size", "block_structure", "weight_block_size"))
    scheme = METHODS[method](given)
    return replace(scheme, bits=tuple(sorted({*bits})), spans=tuple(sorted({*spans})))


def _compressed_tensors(given: Values) -> Scheme:
    _choice(given.get("sparsity_config") or {}, "format", ["dense"], "dense")
    transforms = (given.get("transform_config") or {}).get("config_groups") or {}
    for use in (use for transform in transforms.values() for use in transform.get("apply", [])):
        # Those are in the weights already. Others would have to run in every step.
        _choice(use, "location", ["weight_input", "weight_output"])
    for group in (given.get("config_groups") or {}).values():
        if not isinstance(group, dict) or not (weights := group.get("weights")):
            continue
        _choice(group if group.get("format") else given, "format", COMPRESSED_FORMATS)
        is_float = _choice(weights, "type", ["int", "float"], "int") == "float"
        _choice(weights, "num_bits", (4, 8) if is_float else range(2, 9), 8)
        strategies = ["tensor", "channel", "group", "tensor_group", "block"]
        _choice(weights, "strategy", strategies, "tensor")
        if is_float:
            _choice(weights, "symmetric", [True], True)
    return Scheme("rows")


def _fp8(given: Values) -> Scheme:
    _choice(given, "fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    return Scheme("rows")


def _awq(given: Values) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        _choice(given, key, ["gemm"], "gemm")
    if given.get("backend") == "llm-awq":
        _choice(given, "backend", ["autoawq"])
    _choice(given, "bits", [4], 4)
    return Scheme("awq")


def _gptq(given: Values) -> Scheme:
    key = "checkpoint_format" if given.get("checkpoint_format") else "format"
    version = _choice(given, key, ["gptq", "gptq_v2"], "gptq")
    _choice(given, "bits", (2, 3, 4, 8))
    _choice(given, "pack_dtype", ["int32"], "int32")
    _forbid(given, "is_marlin_format", "adapter", "rotation")
    return Scheme("gptq", lowers_zeros=version == "gptq")


def _auto_round(given: Values) -> Scheme:
    # Older versions give the packing as the backend, and may add a kernel's name to it.
    backend = ":".join(str(given.get("backend")).split(":")[:2])
    usual = backend if backend.startswith("auto_round:") else "auto_round:auto_gptq"
    packing = _choice(given, "packing_format", AUTO_ROUND_PACKINGS, usual)
    _forbid(given, "rotation_config", "hadamard_config", "transform_config")
    scheme = AUTO_ROUND_PACKINGS[packing]
    widths = {"rows": (4, 8), "awq": (4,)}.get(scheme.packing, range(2, 9))
    _choice(given, "bits", widths)
    for own in (given.get("extra_config") or {}).values():
        _choice(own, "bits", [*widths, 16, 32], 16)
    return scheme


METHODS: dict[str, Callable[[Values], Scheme]] = {
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "intel/auto-round": _auto_round,
    "fp8": _fp8,
    "mxfp4": lambda given: Scheme("mxfp4"),
}


def _choice(values: Values, key: str, allowed: Collection[Any], default: Any = None) -> Any:
    value = default if values.get(key) is None else values[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in list(allowed):
        raise StartupError(
            f"it is quantized with the {key} {value!r}, which is not supported; "
            f"the {key} may be {', '.join(map(str, allowed))}"
        )
    return value


def _forbid(values: Values, *keys: str) -> None:
    for key in filter(values.get, keys):
        raise StartupError(f"it is quantized with {key} = {values[key]!r}, which is not supported")


def _numbers(values: Values, keys: tuple[str, ...]) -> Iterator[int]:
    """Finds the positive numbers under these keys, at any depth."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, keys)
        elif key in keys:
            each = value if isinstance(value, list) else str(value).split("x")  # as in "128x128"
            yield from (int(n) for n in each if str(n).isdecimal() and int(n))
