"""Launches the kernels that edit scores and choose tokens."""

from collections.abc import Collection

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from nereid.ops.cuda import choice, edits
from nereid.ops.cutoffs import Cutoffs
from nereid.ops.sampling import ChoiceStage, Sampling

EDITORS_A_ROW = 4


class CudaSampling(Sampling):
    working_rows = 3
    reads_padding = False

    def add(self, flat_scores: Tensor, starts: Tensor, entries: Tensor) -> None:
        _edit(flat_scores, starts, entries, None)

    def penalize(
        self, flat_scores: Tensor, starts: Tensor, entries: Tensor, penalties: Tensor
    ) -> None:
        _edit(flat_scores, starts, entries, penalties)

    def forbid(self, scores: Tensor, mask_rows: Tensor, masks: Tensor) -> None:
        rows, vocabulary = scores.shape
        grid = rows, cdiv(vocabulary, edits.MASKED_BLOCK.value)
        edits.forbid_tokens[grid](scores, mask_rows, masks, vocabulary)

    def choose_best(self, scores: Tensor, chosen: Tensor) -> None:
        _choose(scores.contiguous(), None, chosen)

    def choice_stages(self, wanted: Collection[Cutoffs] | None = None) -> list[ChoiceStage]:
        return [_choose]


def _edit(flat_scores: Tensor, starts: Tensor, entries: Tensor, penalties: Tensor | None) -> None:
    grid, vocabulary = (len(starts) - 1, EDITORS_A_ROW), len(flat_scores) // len(starts)
    # Unfused, the penalties round as on the host, so the same tokens tie.
    edits.edit_scores[grid](
        flat_scores, starts, entries, penalties, vocabulary, enable_fp_fusion=False
    )


def _choose(scores: Tensor, parameters: Tensor | None, chosen: Tensor) -> None:
    """Without parameters every row is greedy."""
    rows, vocabulary = scores.shape
    tile = choice.TILE.value
    chunks = max(tile, next_power_of_2(cdiv(vocabulary, choice.CHUNK.value)))
    peaks = scores.new_empty((rows, chunks), dtype=torch.float32)
    masses = None if parameters is None else torch.empty_like(peaks)
    listed = None if parameters is None else torch.empty_like(peaks, dtype=torch.int32)
    choice.summarize_chunks[rows, chunks // tile](
        scores, parameters, peaks, masses, vocabulary, chunks
    )
    warps = 4 if parameters is None else 16
    choice.choose_token[(rows,)](
        scores, parameters, peaks, masses, listed, chosen, vocabulary, chunks, num_warps=warps
    )
