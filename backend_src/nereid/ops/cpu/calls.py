"""Kernel calls as the C side reads them. This mirrors csrc/call.h."""

import struct
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Op = IntEnum("Op", "LOOKUP SELECT NORM LINEAR ACTIVATE STORE ATTEND MOVE ROUTE COMBINE", start=0)
TYPES = {torch.float32: 0, torch.bfloat16: 1}
ACTIVATIONS = {"silu": 0, "gelu_tanh": 1, "gelu": 2}
STRIP = 16
INT8 = 2  # the type of a cache of bytes

POINTERS = (
    *("x", "residual", "bias", "out", "weight", "indices", "choices"),
    *("keys", "values", "latents", "rotary", "query_norm", "key_norm", "slopes"),
    *("slots", "pages", "parents", "spans"),
)
_INTEGERS = (
    *("op", "type", "rows", "width", "out_width", "centered", "activation"),
    *("parts", "part_step", "matrices", "outputs", "inputs", "int8_activations"),
    *("bits", "group", "has_offsets", "wide_scales"),
    *("sigmoid", "groups", "chosen_groups", "group_top", "normalized"),
    *("heads", "kv_heads", "head_dim", "page_count", "window", "latent", "rotated"),
)
_FIELDS = {"P": POINTERS, "i": _INTEGERS, "f": ("eps", "scale", "softcap")}
_KINDS = {name: kind for kind, names in _FIELDS.items() for name in names}
_ZEROS = dict.fromkeys(_KINDS, 0)
_CALL = struct.Struct("".join(_KINDS.values()) + "0P")

Argument = Tensor | float | None
Calls = NDArray[np.void]


def make_call(arguments: dict[str, Argument]) -> bytes:
    """Tensors become addresses, so the caller must keep them alive."""
    call: dict[str, float] = dict(_ZEROS)
    for name, value in arguments.items():
        if isinstance(value, int | float):
            call[name] = value
        elif value is not None:
            assert value.is_contiguous(), name
            call[name] = value.data_ptr()
    return _CALL.pack(*call.values())


def join_calls(calls: list[bytes]) -> Calls:
    """As an array whose fields can be changed."""
    return np.frombuffer(bytearray().join(calls), np.dtype(list(_KINDS.items()), align=True))
