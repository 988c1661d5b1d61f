"""A GGUF file's tensors, as they were named and ordered before conversion."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.gguf.blocks import QUANTIZED, unpack
from nereid.model.gguf.config import architecture_of
from nereid.model.gguf.header import Entry, Header, Section
from nereid.model.weights.source import Stored
from nereid.ops.quantized import Quantized, Weight, as_floats, pick_rows

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

# {0} is the layer, and {1} the expert.
AT = "model.layers.{0}."
LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.attn_norm": AT + "input_layernorm",
    "blk.attn_q": AT + "self_attn.q_proj",
    "blk.attn_k": AT + "self_attn.k_proj",
    "blk.attn_v": AT + "self_attn.v_proj",
    "blk.attn_q_norm": AT + "self_attn.q_norm",
    "blk.attn_k_norm": AT + "self_attn.k_norm",
    "blk.attn_output": AT + "self_attn.o_proj",
    "blk.ffn_norm": AT + "post_attention_layernorm",
    "blk.ffn_gate": AT + "mlp.gate_proj",
    "blk.ffn_up": AT + "mlp.up_proj",
    "blk.ffn_down": AT + "mlp.down_proj",
}
MIXTRAL = LLAMA | {
    "blk.ffn_gate_inp": AT + "block_sparse_moe.gate",
    "blk.ffn_gate_exps": AT + "block_sparse_moe.experts.{1}.w1",
    "blk.ffn_down_exps": AT + "block_sparse_moe.experts.{1}.w2",
    "blk.ffn_up_exps": AT + "block_sparse_moe.experts.{1}.w3",
}
QWEN_MOE = LLAMA | {
    "blk.ffn_gate_inp": AT + "mlp.gate",
    "blk.ffn_gate_exps": AT + "mlp.experts.{1}.gate_proj",
    "blk.ffn_down_exps": AT + "mlp.experts.{1}.down_proj",
    "blk.ffn_up_exps": AT + "mlp.experts.{1}.up_proj",
}
GEMMA = LLAMA | {
    "blk.post_attention_norm": AT + "post_attention_layernorm",
    "blk.ffn_norm": AT + "pre_feedforward_layernorm",
    "blk.post_ffw_norm": AT + "post_feedforward_layernorm",
}
GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "blk.attn_norm": "transformer.h.{0}.ln_1",
    "blk.attn_qkv": "transformer.h.{0}.attn.c_attn",
    "blk.attn_output": "transformer.h.{0}.attn.c_proj",
    "blk.ffn_norm": "transformer.h.{0}.ln_2",
    "blk.ffn_up": "transformer.h.{0}.mlp.c_fc",
    "blk.ffn_down": "transformer.h.{0}.mlp.c_proj",
}
NAMES = {"llama": MIXTRAL, "qwen3moe": QWEN_MOE, "gemma2": GEMMA, "gemma3": GEMMA, "gpt2": GPT2}


@dataclass(frozen=True)
class Converted(Stored):
    kind: str = "F32"
    # llama.cpp puts each pair of rows that rotate together side by side, in heads of this size.
    head_dim: int = 0
    shift: float = 0  # it adds this to the gains of Gemma's norms

    def read(self, *part: slice) -> Tensor:
        rows, columns = self.ranges(part)
        values = as_floats(self._rows(rows))
        values = values[:, columns.start : columns.stop] if part[1:] else values
        return values.float() - self.shift if self.shift else values

    def read_packed(self, *part: slice) -> Weight:
        if not self.format:
            return self.read(*part)
        (rows, columns), group = self.ranges(part), self.format.group
        if columns.start % group or columns.stop % group:
            raise StartupError(
                f"{self.key} in {self.path.name} cannot be cut inside its groups of {group} "
                "values; choose another --tensor-parallel"
            )
        whole = self._rows(rows)
        assert isinstance(whole, Quantized)
        groups = slice(columns.start // group, columns.stop // group)
        offsets = None if whole.offsets is None else whole.offsets[:, groups]
        codes = whole.codes[:, columns.start : columns.stop]
        return Quantized(self.format, codes, whole.scales[:, groups], offsets)

    def _rows(self, rows: range) -> Weight:
        size = self.head_dim or 1
        heads = range(rows.start - rows.start % size, rows.stop + -rows.stop % size)
        assert self.extent
        block: Weight
        if self.format:
            block = unpack(self.extent.read(heads), self.kind)
        else:
            block = super().read(slice(heads.start, heads.stop))
        if not self.head_dim:
            return block
        order = torch.arange(len(heads)).view(-1, size // 2, 2).transpose(1, 2).flatten()
        return pick_rows(block, order[rows.start - heads.start :][: len(rows)])


def list_tensors(header: Header) -> list[Stored]:
    architecture = architecture_of(header)
    names, keys = NAMES.get(architecture, LLAMA), Section(header.metadata, f"{architecture}.")
    heads = {}
    if architecture == "llama":
        count = keys.number("attention.head_count")
        heads = {"blk.attn_q": count, "blk.attn_k": keys.number("attention.head_count_kv", count)}
    found: list[Stored] = []
    for name, entry in header.tensors.items():
        if name == "rope_freqs.weight":
            continue
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        module = match and (f"blk.{match[2]}" if match[1] else match[2])
        if not match or not module or module not in names:
            file = entry.extent.path.name
            raise StartupError(f"{file} holds {name}, for which {architecture} has no place")
        is_stack = module.endswith("_exps") and len(entry.shape) == 3
        for expert, own in enumerate(_experts(entry) if is_stack else [entry]):
            stored = _stored(name, own)
            if module in heads and own.shape[0] % (2 * heads[module]):
                raise StartupError(f"{name} in {stored.path.name} has no {heads[module]} heads")
            found.append(
                replace(
                    stored,
                    key=f"{names[module].format(match[1], expert)}.{match[3]}",
                    head_dim=own.shape[0] // heads[module] if module in heads else 0,
                    shift=float(names is GEMMA and module.endswith("norm")),
                )
            )
    return found


def rope_factors(header: Header) -> list[float] | None:
    """What Llama 3's scaling divides each frequency by."""
    entry = header.tensors.get("rope_freqs.weight")
    return _stored("rope_freqs.weight", entry).read().tolist() if entry else None


def main_dtype(header: Header) -> torch.dtype:
    sizes: Counter[str] = Counter()
    for entry in header.tensors.values():
        sizes[entry.kind] += math.prod(entry.shape)
    return FLOATS.get(max(sizes, key=sizes.__getitem__), torch.bfloat16)


def _stored(name: str, entry: Entry) -> Converted:
    kind, shape, extent = entry
    if kind not in FLOATS and (kind not in QUANTIZED or len(shape) != 2):
        known = ", ".join([*FLOATS, *QUANTIZED] if len(shape) == 2 else FLOATS)
        raise StartupError(f"{name} in {extent.path.name} is {kind}, which is not one of {known}")
    format = QUANTIZED[kind][0] if kind in QUANTIZED else None
    return Converted(
        extent.path, name, shape, None, format, extent, FLOATS.get(kind, torch.float32), kind
    )


def _experts(stack: Entry) -> list[Entry]:
    (count, *shape), whole = stack.shape, stack.extent
    first = replace(whole, row_bytes=whole.row_bytes // shape[0])
    offsets = range(whole.offset, whole.offset + count * whole.row_bytes, whole.row_bytes)
    return [Entry(stack.kind, tuple(shape), replace(first, offset=at)) for at in offsets]
