"""Experts that a folder stores as MXFP4, listed one matrix at a time and still packed.

A projection is three stacks with a row for each expert: `_blocks` has two 4-bit floats in each
byte, `_scales` a power of two for each 32 of those, and `_bias` plain floats.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.quantized.bit_fields import signed, unpack_fields
from nereid.model.quantized.matrix import ScaledMatrix
from nereid.model.quantized.rows import scale_values
from nereid.model.weights.stored import StoredTensor
from nereid.ops.quantized import MXFP4

BLOCKS = re.compile(r"(.*\.experts\.)(gate_up_proj|down_proj)_blocks")
# The matrices whose rows alternate in each stack.
INTERLEAVED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class ExpertRows:
    """One matrix's rows in a stack: every `step`th of an expert's, from `first`."""

    expert: int
    first: int
    step: int

    def read(self, stack: StoredTensor, rows: range) -> Tensor:
        span = slice(rows.start * self.step, rows.stop * self.step)
        return stack.read(slice(self.expert, self.expert + 1), span)[0, self.first :: self.step]


@dataclass(frozen=True, kw_only=True)
class PackedExpert(ScaledMatrix):
    place: ExpertRows
    blocks: StoredTensor
    exponents: StoredTensor

    def codes(self, rows: range) -> Tensor:
        return signed(unpack_fields(self.place.read(self.blocks, rows).flatten(1), 4), 4)

    def scales(self, rows: range) -> Tensor:
        return scale_values(self.place.read(self.exponents, rows)) / 2  # the codebook is doubled


@dataclass(frozen=True, kw_only=True)
class ExpertBias(StoredTensor):
    place: ExpertRows
    biases: StoredTensor

    def read(self, *part: slice) -> Tensor:
        return self.place.read(self.biases, self.ranges(part)[0])


def split_mxfp4_experts(tensors: list[StoredTensor]) -> list[StoredTensor]:
    """Replaces each MXFP4 projection's stacks by its experts' tensors. Other tensors are kept."""
    by_key = {stored.key: stored for stored in tensors}
    experts: list[StoredTensor] = []
    replaced = set()
    for match in filter(None, map(BLOCKS.fullmatch, by_key)):
        parent, projection = match.groups()
        keys = [f"{parent}{projection}_{part}" for part in ("blocks", "scales", "bias")]
        for key in sorted(set(keys) - by_key.keys()):
            raise StartupError(f"{by_key[match[0]].path.name} holds {match[0]} without {key}")
        experts += _experts(parent, INTERLEAVED[projection], *(by_key[key] for key in keys))
        replaced |= set(keys)
    return [stored for stored in tensors if stored.key not in replaced] + experts


def _experts(
    parent: str,
    modules: tuple[str, ...],
    blocks: StoredTensor,
    scales: StoredTensor,
    biases: StoredTensor,
) -> Iterator[StoredTensor]:
    _check_stacks(len(modules), blocks, scales, biases)
    count, rows, groups = scales.shape
    outputs = rows // len(modules)
    for expert in range(count):
        for first, module in enumerate(modules):
            name, place = f"{parent}{expert}.{module}", ExpertRows(expert, first, len(modules))
            yield PackedExpert(
                blocks.path,
                f"{name}.weight",
                (outputs, groups * MXFP4.group),
                extent=blocks.extent,
                encoding=MXFP4,
                place=place,
                blocks=blocks,
                exponents=scales,
            )
            yield ExpertBias(
                biases.path,
                f"{name}.bias",
                (outputs,),
                extent=biases.extent,
                dtype=biases.dtype,
                place=place,
                biases=biases,
            )


def _check_stacks(
    matrices: int, blocks: StoredTensor, scales: StoredTensor, biases: StoredTensor
) -> None:
    for stack in (blocks, scales):
        stack.require_type(torch.uint8)
    if blocks.shape[3:] != (MXFP4.group // 2,) or blocks.shape[1] % matrices:
        raise StartupError(
            f"{blocks.title} has shape {list(blocks.shape)}, "
            "which is not that of experts' MXFP4 blocks"
        )
    scales.require_shape(blocks.shape[:3], blocks.key)
    biases.require_shape(blocks.shape[:2], blocks.key)
