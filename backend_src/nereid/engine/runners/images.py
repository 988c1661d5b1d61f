"""Fills the decoder's image tables for a pass, in the order that `BatchBuilder` gives the rows."""

import torch

from nereid.engine.sequence import Segment
from nereid.model.decoder import Decoder
from nereid.model.network import Network


def first_image_position(decoder: Network) -> int | None:
    """Where the rotary table's rows for image tokens begin. None if the model reads no images."""
    return decoder.spec.context_length if decoder.spec.images else None


def load_image_rows(decoder: Network, segments: list[Segment]) -> None:
    if not (isinstance(decoder, Decoder) and (tables := decoder.images) and decoder.spec.images):
        return
    features, positions = [], []
    for segment in segments:
        # Other ranks have no sequences. Their features stay zero.
        images = segment.sequence.images if segment.sequence else None
        for run in segment.image_runs:
            slots = segment.slots_of(run)
            first, stop = slots.start - run.start, slots.stop - run.start
            if images:
                whole = images.placed[run.image].features
                features.append(whole[:, run.first_feature + first : run.first_feature + stop])
            if run.columns:
                cells = torch.arange(first, stop)
                axes = torch.zeros_like(cells), cells // run.columns, cells % run.columns
                positions.append(run.position + torch.stack(axes, 1))
    if features:
        for table, rows in zip(tables.features, torch.cat(features, 1), strict=True):
            table[1 : 1 + len(rows)].copy_(rows)
    if positions and tables.rope and tables.rotary is not None:
        rows = tables.rope.on_three_axes(torch.cat(positions), decoder.spec.images.axes)
        tables.rotary[1 : 1 + len(rows)].copy_(rows)
