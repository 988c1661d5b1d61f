"""GPTQ's and AWQ's matrices, which have a column for each output.

Both have `scales` [groups, outputs], and `qzeros` of that shape, packed along the outputs. GPTQ
packs `qweight` along the inputs, and AWQ along the outputs.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nereid.errors import StartupError
from nereid.model.quantized.bit_fields import signed, unpack_fields, word_count, words_of
from nereid.model.quantized.matrix import ScaledMatrix, span_of
from nereid.model.quantized.rows import SCALE_TYPES
from nereid.model.quantized.scheme import Scheme
from nereid.model.weights.stored import StoredTensor
from nereid.ops.quantized import Format


@dataclass(frozen=True, kw_only=True)
class GptqMatrix(ScaledMatrix):
    qweight: StoredTensor
    qzeros: StoredTensor
    group_scales: StoredTensor
    lowers_zeros: bool
    block_multiple = 8  # any block of outputs touches every page of the tensor

    def codes(self, rows: range) -> Tensor:
        words, bits = self.qweight.read(slice(None), _cut(rows)), self.encoding.bits
        return signed(unpack_fields(words.T, bits)[:, : self.shape[1]], bits)

    def scales(self, rows: range) -> Tensor:
        return self.group_scales.read(slice(None), _cut(rows)).T.float()

    def zeros(self, rows: range) -> Tensor:
        bits = self.encoding.bits
        words, wanted = words_of(rows, bits)
        packed, rest = self.qzeros.read(slice(None), words), self.lowers_zeros
        if self.lowers_zeros and 32 % bits == 0:
            # Writers subtract from whole words, so a zero point of 0 has borrowed from the next.
            packed, rest = (packed.long() + (2**32 - 1) // (2**bits - 1)).int(), False
        return ((unpack_fields(packed, bits)[:, wanted] + rest) & (1 << bits) - 1).T


@dataclass(frozen=True, kw_only=True)
class AwqMatrix(GptqMatrix):
    def codes(self, rows: range) -> Tensor:
        return signed(_awq_rows(self.qweight, rows), 4)

    def zeros(self, rows: range) -> Tensor:
        return _awq_rows(self.qzeros, rows)


def _awq_rows(stored: StoredTensor, rows: range) -> Tensor:
    """A word holds eight outputs: the even ones, and then the odd ones."""
    words, wanted = words_of(rows, 4)
    packed = stored.read(slice(None), words).T.contiguous()
    shifts = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28], dtype=torch.int32)
    return (packed[:, None] >> shifts[:, None]).byte().flatten(0, 1)[wanted] & 15


def _cut(rows: range) -> slice:
    return slice(rows.start, rows.stop)


def column_matrix(key: str, parts: Mapping[str, StoredTensor], scheme: Scheme) -> ScaledMatrix:
    qweight, qzeros, scales = parts["qweight"], parts["qzeros"], parts["scales"]
    scales.require_type(*SCALE_TYPES)
    for stored in (qweight, qzeros):
        stored.require_type(torch.int32)
    for stored in (qweight, qzeros, scales):
        if len(stored.shape) != 2 or not all(stored.shape):
            raise StartupError(f"{stored.title} is not a matrix")
    (groups, outputs), ids, is_awq = scales.shape, parts.get("g_idx"), scheme.packing == "awq"
    widths = [4] if is_awq else [bits for bits in scheme.bits if 2 <= bits <= 8]
    fitting = (bits for bits in widths if word_count(outputs, bits) == qzeros.shape[1])
    bits = next(fitting, widths[0])
    qzeros.require_shape((groups, word_count(outputs, bits)), scales.key)
    inputs = qweight.shape[0] if is_awq else qweight.shape[0] * 32 // bits
    qweight.require_shape((qweight.shape[0], qzeros.shape[1] if is_awq else outputs), scales.key)
    group = span_of(scales, groups, inputs, scheme.spans)
    matrix = (AwqMatrix if is_awq else GptqMatrix)(
        qweight.path,
        key,
        (outputs, inputs),
        extent=qweight.extent,
        encoding=Format(bits, group, scale_type=SCALE_TYPES[scales.dtype]),
        qweight=qweight,
        qzeros=qzeros,
        group_scales=scales,
        lowers_zeros=scheme.lowers_zeros,
    )
    return matrix.with_zeros_if_needed().with_groups(ids)
