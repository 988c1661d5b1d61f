"""Kernel calls as the C side reads them. This mirrors csrc/call.h."""

from collections.abc import Sequence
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
_FIELDS = {np.uintp: POINTERS, np.int32: _INTEGERS, np.float32: ("eps", "scale", "softcap")}
_CALL = np.dtype([(name, kind) for kind, names in _FIELDS.items() for name in names], align=True)

Argument = Tensor | float | None
Call = dict[str, float]
Calls = NDArray[np.void]


def make_call(arguments: dict[str, Argument]) -> Call:
    """Tensors become addresses, so the caller must keep them alive."""
    call: Call = {}
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            assert value.is_contiguous(), name
            call[name] = value.data_ptr()
        elif value is not None:
            call[name] = value
    return call


def pack_calls(calls: Sequence[Call]) -> Calls:
    names = _CALL.names or ()
    return np.array([tuple(call.get(name, 0) for name in names) for call in calls], _CALL)
