"""Decides whether a checkpoint is loaded with its layer for multi-token prediction."""

import logging
from copy import copy
from dataclasses import replace

import torch

from nereid.devices import Device
from nereid.errors import StartupError
from nereid.model.checkpoint import (
    Checkpoint,
    open_checkpoint,
)
from nereid.model.decoder import load_mtp
from nereid.model.module_loader import ModuleLoader, keep_decoder_tensors
from nereid.model.weights.plan import Placer
from nereid.model.weights.stored import Weights
from nereid.ops.reference import ReferenceOps
from nereid.settings import Settings

log = logging.getLogger(__name__)


def with_mtp_if_used(checkpoint: Checkpoint, device: Device, has_drafter: bool) -> Checkpoint:
    """Keeps the layer for multi-token prediction only if it is there, and will draft."""
    settings, without = device.settings, without_mtp(checkpoint)
    has_drafter |= bool(settings.draft_model)
    if settings.speculation == "mtp":
        if has_drafter:
            raise StartupError("--speculation mtp takes no --draft-model")
        checkpoint = _with_models_mtp(checkpoint, settings)
        if not _has_mtp(checkpoint):
            raise StartupError(
                "--speculation mtp: the checkpoint has no layer for multi-token prediction"
            )
        return checkpoint
    if settings.speculation != "auto" or has_drafter or device.compiles_every_shape:
        return without
    try:
        checkpoint = _with_models_mtp(checkpoint, settings)
        return checkpoint if _has_mtp(checkpoint) else without
    except StartupError as fault:
        log.warning("not drafting with the layer for multi-token prediction: %s", fault)
        return without


def without_mtp(checkpoint: Checkpoint) -> Checkpoint:
    """Makes loading ignore the MTP layer's tensors. Only rank 0 ever loads them."""
    return replace(checkpoint, spec=replace(checkpoint.spec, mtp=None))


def _with_models_mtp(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """Takes the layer from `--model` if `--weights` lacks it, as a live update's weights may."""
    names, mtp, given = checkpoint.spec.names, checkpoint.spec.mtp, checkpoint.weights
    if not (settings.weights and mtp) or any(name.startswith(mtp.at) for name in given):
        return checkpoint
    own = open_checkpoint(settings.model, settings.revision, settings.trust_remote_code).weights
    own.keep_as({name: name for name in own if name.startswith(mtp.at)})
    tensors = [*given.unclaimed(), *own.unclaimed()]
    return replace(checkpoint, weights=Weights(tensors, names.prefix, names.ignored))


def _has_mtp(checkpoint: Checkpoint) -> bool:
    """Whether it has an MTP layer. Raises if a tensor of the layer is missing or misshapen."""
    if not checkpoint.spec.mtp:
        return False
    weights = copy(checkpoint.weights)
    checker = Placer(ReferenceOps(torch.device("meta"), torch.float32))
    keep_decoder_tensors(weights, checkpoint.spec)
    return load_mtp(ModuleLoader(checkpoint.spec, weights, checker)) is not None
