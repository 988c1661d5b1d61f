"""Decides whether a checkpoint is served with images, and loads its vision tower."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
import torch
import transformers
from msgspec import structs

from nereid.devices import Device
from nereid.engine.runners.buckets import StepCapacity
from nereid.errors import StartupError
from nereid.model.checkpoint import Checkpoint
from nereid.model.families.vision import VISION
from nereid.model.files import read_json
from nereid.model.quantized.scheme import take_scheme
from nereid.model.vision import VisionTower
from nereid.settings import Settings

log = logging.getLogger(__name__)


def with_images(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """Adds the checkpoint's `vision`. If anything that images need is missing, text still works."""
    config = _read_if_present(checkpoint.folder / "config.json") if settings.max_images else {}
    if config.get("model_type") not in VISION:
        return checkpoint
    try:
        return _with_vision(checkpoint, config, settings)
    except Exception as cause:  # transformers raises many types for a bad config
        if settings.image_processor:
            raise StartupError(f"--image-processor: {cause}") from cause
        log.warning("serving text only, and no images: %s", cause)
        return checkpoint


def load_tower(device: Device, checkpoint: Checkpoint, dtype: torch.dtype) -> VisionTower | None:
    if not checkpoint.vision:
        return None
    has_bfloat16 = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    if device.kind == "cpu" and not has_bfloat16:
        dtype = torch.float32  # torch would emulate the others, several times as slowly
    try:
        return VisionTower(checkpoint.vision, checkpoint.weights, device.torch, dtype)
    except Exception as cause:
        raise StartupError(
            f"cannot load the vision tower, which --max-images 0 leaves out: {cause}"
        ) from cause


def _with_vision(checkpoint: Checkpoint, values: dict[str, Any], settings: Settings) -> Checkpoint:
    folder, data = checkpoint.folder, checkpoint.tokenizer
    if not data:
        raise StartupError("the checkpoint has no tokenizer")
    take_scheme(values, folder)
    config = transformers.AutoConfig.for_model(**values)
    vision = VISION[config.model_type](config, _processor_values(folder, settings))
    if not vision.tensors_in(checkpoint.weights):
        raise StartupError("the checkpoint has no vision tower")
    layout = vision.layout(tokenizers.Tokenizer.from_str(data.definition).id_to_token)
    if not (layout.marker and layout.token):
        raise StartupError("the tokenizer lacks the image tokens that config.json names")
    spec = replace(vision.spec, table_rows=1 + StepCapacity.of(settings, 1, 1).rows)
    if spec.two_way and (length := layout.shape(1, 1).length) > settings.prefill_tokens:
        raise StartupError(f"an image's {length} tokens must fit in --max-prefill-tokens")
    # Older checkpoints keep the template that knows of images apart from the tokenizer's.
    template = _read_if_present(folder / "chat_template.json").get("chat_template")
    if not template or settings.chat_template or (folder / "chat_template.jinja").exists():
        template = data.chat_template
    return replace(
        checkpoint,
        spec=replace(checkpoint.spec, images=spec),
        tokenizer=structs.replace(data, images=layout, chat_template=template),
        vision=vision,
    )


def _processor_values(folder: Path, settings: Settings) -> dict[str, Any]:
    values = _read_if_present(folder / "processor_config.json").get("image_processor")
    if not (values := values or _read_if_present(folder / "preprocessor_config.json")):
        raise StartupError("the checkpoint has no preprocessor_config.json")
    return dict(values) | msgspec.json.decode(settings.image_processor or "{}", type=dict[str, Any])


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
