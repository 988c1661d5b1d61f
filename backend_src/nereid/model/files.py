"""Reads JSON files, and lists the tensors in safetensors and pickled ones."""

import json
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from nereid.errors import StartupError
from nereid.model.extents import Extent, stamp_of
from nereid.model.weights.stored import FLOATS, StoredTensor

DTYPES = FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes(), object_hook=_tagged_float))
    except (ValueError, TypeError) as cause:
        raise StartupError(f"{path.name} is not valid JSON: {cause}") from cause


def _tagged_float(values: dict[str, Any]) -> Any:
    """transformers writes an infinity as {"__float__": "Infinity"}."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values


def list_file_tensors(path: Path) -> list[StoredTensor]:
    if not path.is_file():
        raise StartupError(f"{path.name} is missing")
    return _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)


def _safetensors(path: Path) -> list[StoredTensor]:
    stamp = stamp_of(path.stat())
    try:
        # The library checks the header against the file, but it tells no offsets. Reading through
        # it would parse the header again for each block, or else keep the file's pages mapped.
        with safe_open(path, "np"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except SafetensorError as cause:
        raise StartupError(f"{path.name} is damaged or incomplete: {cause}") from cause
    header.pop("__metadata__", None)
    found = []
    for key, entry in sorted(header.items()):
        if entry["dtype"] not in DTYPES:
            raise StartupError(f"{key} in {path.name} has the unsupported type {entry['dtype']}")
        shape, dtype = tuple(entry["shape"]), DTYPES[entry["dtype"]]
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        extent = Extent(path, stamp, start + entry["data_offsets"][0], row_bytes)
        found.append(StoredTensor(path, key, shape, extent=extent, dtype=dtype))
    return found


def _pickled(path: Path) -> list[StoredTensor]:
    try:
        # Read this way, a pickle can run no code.
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return [
            StoredTensor(path, key, tuple(values.shape), values.detach(), dtype=values.dtype)
            for key, values in tensors.items()
        ]
    except (pickle.UnpicklingError, AttributeError) as cause:
        # Not torch's message, which advises loading it unsafely.
        raise StartupError(f"{path.name} is damaged, or holds more than tensors") from cause
    except Exception as cause:
        raise StartupError(f"{path.name} is damaged or incomplete: {cause!r}") from cause
