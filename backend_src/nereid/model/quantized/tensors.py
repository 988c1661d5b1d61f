"""Lists a quantized folder's tensors under the names that they had before it was quantized."""

import re
from collections import defaultdict
from dataclasses import replace

from nereid.errors import StartupError
from nereid.model.quantized.gptq import column_matrix
from nereid.model.quantized.mxfp4 import split_mxfp4_experts
from nereid.model.quantized.rows import row_matrix
from nereid.model.quantized.scheme import Scheme
from nereid.model.weights.stored import FLOATS, StoredTensor

# Each gives the weight's name or its module's, and then the part's.
COLUMN_PART = re.compile(r"(.*)\.(qweight|qzeros|scales|g_idx)")
ROW_PART = re.compile(
    r"(.*?)(|_packed|_scale|_scale_inv|_global_scale|_zero_point|_g_idx|_shape)",
)
# Static scales of activations, keys and values are dropped, since ours are computed in each step.
UNUSED = re.compile(
    r"\.(input|output|[qkv]|kv|prob)_(scale|global_scale|zero_point)$|[._]activation_scale$"
)


def join_quantized(tensors: list[StoredTensor], scheme: Scheme | None) -> list[StoredTensor]:
    if scheme and scheme.packing == "mxfp4":
        tensors = split_mxfp4_experts(tensors)
    elif scheme:
        tensors = [stored for stored in tensors if not UNUSED.search(stored.key)]
        tensors = (_by_rows if scheme.packing == "rows" else _by_columns)(tensors, scheme)
    for stored in tensors:
        # Casting codes to floats would give nonsense.
        is_weight = stored.key.endswith(("weight", "weight_packed")) or len(stored.shape) == 3
        if is_weight and stored.dtype not in FLOATS.values():
            raise StartupError(
                f"{stored.title} is quantized ({stored.dtype}), "
                "but no quantization_config describes that"
            )
    return tensors


class QuantizedTensors(dict[str, StoredTensor]):
    """The codes, scales and other tensors of one weight, by the endings of their names."""

    stem = ""  # the start that their names share

    def __missing__(self, name: str) -> StoredTensor:
        first = next(iter(self.values()))
        raise StartupError(f"{first.path.name} holds {first.key} without {self.stem}{name}")


def _grouped(tensors: list[StoredTensor], pattern: re.Pattern[str]) -> dict[str, QuantizedTensors]:
    found: dict[str, QuantizedTensors] = defaultdict(QuantizedTensors)
    for stored in tensors:
        if match := pattern.fullmatch(stored.key):
            found[match[1]][match[2]] = stored
            found[match[1]].stem = stored.key[: match.start(2)]
    return found


def _by_rows(tensors: list[StoredTensor], scheme: Scheme) -> list[StoredTensor]:
    joined: list[StoredTensor] = []
    for key, parts in _grouped(tensors, ROW_PART).items():
        codes = parts.get("_packed") or parts.get("")
        if codes and len(codes.shape) > 1 and codes.dtype not in FLOATS.values():
            is_weight = len(parts) > 1 or codes.key.endswith(("weight", "_packed"))
            joined.append(row_matrix(key, parts, scheme) if is_weight else codes)
        else:  # it was left in floats, or its name only looks like a part's
            joined += parts.values()
    return joined


def _by_columns(tensors: list[StoredTensor], scheme: Scheme) -> list[StoredTensor]:
    modules = {
        name: own for name, own in _grouped(tensors, COLUMN_PART).items() if "qweight" in own
    }
    joined: list[StoredTensor] = [
        column_matrix(f"{name}.weight", parts, scheme) for name, parts in modules.items()
    ]
    for stored in tensors:
        module, _, name = stored.key.rpartition(".")
        if module in modules and name == "bias":
            # AutoGPTQ writes zeros for a module that has no bias.
            joined.append(replace(stored, is_optional=not stored.read().any()))
        elif name not in modules.get(module, ()):
            joined.append(stored)
    return joined
