"""Puts values into a request's tensors, and reads those of a response."""

import json
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tritonclient.utils import deserialize_bytes_tensor, serialize_byte_tensor, triton_to_np_dtype

from nereid_client.errors import InvalidRequest

_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "BOOL": lambda value: bool(operator.index(value)),
    "INT32": operator.index,
    "UINT64": operator.index,
    "FP32": float,
    "BYTES": lambda value: str.encode(json.dumps(value) if isinstance(value, dict) else value),
}


def read_arrays(response: Any) -> dict[str, Any]:
    """A response's tensors by name, in one pass. tritonclient searches again for each tensor."""
    arrays = {}
    for tensor, content in zip(response.outputs, response.raw_output_contents, strict=True):
        if (kind := tensor.datatype) == "BYTES":
            flat = deserialize_bytes_tensor(content)
        else:
            flat = np.frombuffer(content, triton_to_np_dtype(kind))
        arrays[tensor.name] = flat.reshape(tensor.shape[:])
    return arrays


def add_input(request: Any, name: str, value: Any, kind: str, rank: int = 0) -> None:
    add_array(request, name, as_array(name, value, kind, rank), kind)


def add_column(request: Any, name: str, values: list[Any], kind: str = "BYTES") -> None:
    add_array(request, name, as_array(name, values, kind, 1).T, kind)


def add_array(request: Any, name: str, array: Any, kind: str) -> None:
    if array.size:
        request.inputs.add(name=name, datatype=kind, shape=array.shape)
        content = serialize_byte_tensor(array).item() if kind == "BYTES" else array.tobytes()
        request.raw_input_contents.append(content)


def as_array(name: str, value: Any, kind: str, rank: int) -> Any:
    dtype = triton_to_np_dtype(kind)
    try:
        if rank == 2:
            return np.array(value, dtype, ndmin=2)[None]
        items = value if rank and not isinstance(value, str) else [value]
        values = list(map(_CONVERSIONS[kind], items))
    except (TypeError, ValueError, OverflowError) as cause:
        raise InvalidRequest(f"{name}: {cause}") from None
    for item in (min(values), max(values)) if values and "INT" in kind else ():
        if not (limits := np.iinfo(dtype)).min <= item <= limits.max:
            raise InvalidRequest(f"{name}: {item} is not in {limits.min} to {limits.max}")
    # An empty list of words is sent as one empty word, which is ignored but replaces the defaults.
    with np.errstate(over="ignore"):  # the server refuses the infinity by name
        return np.array([values or [b""] * (kind == "BYTES")], dtype)
