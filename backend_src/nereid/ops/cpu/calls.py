"""Kernel calls as the C side reads them. The constants mirror those in csrc/."""

import struct
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

try:
    from nereid.ops.cpu import _kernels
except ImportError:
    _LAYOUT = []
else:
    _LAYOUT = _kernels.call_fields()

Op = IntEnum(
    "Op",
    "LOOKUP SELECT NORM LINEAR ACTIVATE STORE ATTEND MOVE ROUTE COMBINE "
    "COLUMNS SCALE GATE CONVOLVE RECUR LOW_RANK",
    start=0,
)
TYPES = {torch.float32: 0, torch.bfloat16: 1}
ACTIVATIONS = ["silu", "gelu_tanh", "gelu", "relu2", "sigmoid", "identity", "clamped_swiglu"]
SCALE_TYPES = {"float32": 0, "bfloat16": 1, "float16": 4}
STEPS = [None, "int8", "e4m3"]
STRIP = 16
STATE_BLOCK = 32
CHANNELS_PER_TASK = 512
INT8 = 2  # the type of a cache of bytes

_KINDS = {name.rpartition(".")[2]: kind for name, _, kind in _LAYOUT}
POINTERS = [name for name, kind in _KINDS.items() if kind == "P"]  # a call begins with them
_ZEROS = dict.fromkeys(_KINDS, 0)
_CALL = struct.Struct("".join(_KINDS.values()) + "0P")
_RECORD = np.dtype(list(_KINDS.items()), align=True)
assert all(_RECORD.fields[n.rpartition(".")[2]][1] == at for n, at, _ in _LAYOUT)  # type: ignore[index]

Argument = Tensor | float | None
Calls = NDArray[np.void]


def make_call(arguments: dict[str, Argument]) -> bytes:
    """Packs one call. Tensors become addresses, so the caller must keep them alive."""
    call: dict[str, float] = dict(_ZEROS)
    for name, value in arguments.items():
        if isinstance(value, int | float):
            call[name] = value
        elif value is not None:
            assert value.is_contiguous(), name
            call[name] = value.data_ptr()
    return _CALL.pack(*call.values())


def join_calls(calls: list[bytes]) -> Calls:
    """Joins calls into an array whose fields can be changed."""
    return np.frombuffer(bytearray().join(calls), _RECORD)
