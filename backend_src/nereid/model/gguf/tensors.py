"""Lists a GGUF file's tensors, under the names that they had before conversion."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch

from nereid.errors import StartupError
from nereid.model.gguf.architectures import ARCHITECTURES
from nereid.model.gguf.architectures.common import ROPE_FREQS, Architecture
from nereid.model.gguf.config import architecture_of, read_config
from nereid.model.gguf.converted import FLOATS, ConvertedTensor
from nereid.model.gguf.header import Header, TensorInfo
from nereid.model.weights.stored import StoredTensor

NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>.*?)(?P<suffix>\.weight|\.bias|)")
# Tensors that the converter makes from two of equal size.
HALVES = {
    "blk.ffn_gate_up_exps": ("blk.ffn_gate_exps", "blk.ffn_up_exps"),
    "blk.ssm_beta_alpha": ("blk.ssm_beta", "blk.ssm_alpha"),
}


def list_tensors(header: Header) -> list[StoredTensor]:
    architecture, config = ARCHITECTURES[architecture_of(header)], read_config(header)
    restored = (
        architecture.restore(stored, config)
        for name in header.tensors
        if name != ROPE_FREQS
        for stored in _originals(header, architecture, name)
    )
    return [stored for stored in restored if stored]


def main_dtype(header: Header) -> torch.dtype:
    sizes: Counter[str] = Counter()
    for entry in header.tensors.values():
        sizes[entry.kind] += math.prod(entry.shape)
    return FLOATS.get(max(sizes, key=sizes.__getitem__), torch.bfloat16)


def _originals(header: Header, architecture: Architecture, name: str) -> Iterator[ConvertedTensor]:
    """The tensors that the converter stacked or joined into the one of this name."""
    match, entry = NAME.fullmatch(name), header.tensors[name]
    assert match
    layer, suffix = match["layer"], match["suffix"]
    module = f"blk.{match['module']}" if layer else match["module"]
    is_stack = module.endswith("_exps") and len(entry.shape) > 1
    for expert, own in enumerate(_unstacked(entry) if is_stack else [entry]):
        start = 0
        for part, rows in _row_counts(header, architecture, layer, module, own.shape[0]).items():
            # A name that transformers does not end with .weight or .bias is listed whole.
            key = architecture.names.get(part + suffix)
            if not key and suffix and part in architecture.names:
                key = architecture.names[part] + suffix
            if not key:
                raise StartupError(
                    f"{entry.extent.path.name} holds {name}, "
                    f"for which {architecture_of(header)} has no place"
                )
            stored = ConvertedTensor.of(name, _rows(own, start, rows))
            yield replace(stored, key=key.format(layer=layer, expert=expert))
            start += rows


def _row_counts(
    header: Header, architecture: Architecture, layer: str | None, module: str, rows: int
) -> dict[str, int]:
    """The modules whose rows a tensor holds, in order."""
    if module in HALVES:
        return dict(zip(HALVES[module], (rows // 2, rows - rows // 2), strict=True))
    # A layer's output matrix has a column for each value that its heads give.
    recurrent_output = header.tensors.get(f"blk.{layer}.ssm_out.weight")
    attention_output = header.tensors.get(f"blk.{layer}.attn_output.weight")
    if module == "blk.attn_qkv_gate" and recurrent_output:
        gate = min(recurrent_output.shape[-1], rows)
        return {"blk.attn_qkv": rows - gate, "blk.attn_gate": gate}
    if module == "blk.attn_qkv" and attention_output and "blk.attn_q" in architecture.names:
        query = min(attention_output.shape[-1] * (2 if architecture.gates_attention else 1), rows)
        key = (rows - query) // 2
        return {"blk.attn_q": query, "blk.attn_k": key, "blk.attn_v": rows - query - key}
    return {module: rows}


def _rows(entry: TensorInfo, start: int, count: int) -> TensorInfo:
    offset = entry.extent.offset + start * entry.extent.row_bytes
    return TensorInfo(entry.kind, (count, *entry.shape[1:]), replace(entry.extent, offset=offset))


def _unstacked(stack: TensorInfo) -> list[TensorInfo]:
    (count, *shape), whole = stack.shape, stack.extent
    first = replace(whole, row_bytes=whole.row_bytes // shape[0])
    offsets = range(whole.offset, whole.offset + count * whole.row_bytes, whole.row_bytes)
    return [TensorInfo(stack.kind, tuple(shape), replace(first, offset=at)) for at in offsets]
