"""Finds a model on disk or on the hub, and reads what describes it."""

import codecs
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import huggingface_hub
import torch

from nereid.errors import StartupError
from nereid.model.compat import load_tokenizer, make_config, special_tokens
from nereid.model.families import FAMILIES
from nereid.model.loader import build_decoder
from nereid.model.network import Network
from nereid.model.placer import Placer
from nereid.model.shard import Shard
from nereid.model.spec import DecoderSpec
from nereid.model.weights import Weights
from nereid.settings import Settings
from nereid.text.tokenizer import TokenizerData

DESCRIPTION_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    spec: DecoderSpec
    dtype: torch.dtype
    weights: Weights
    tokenizer: TokenizerData | None
    generation_config: dict[str, Any]
    eos_ids: frozenset[int]
    build: Callable[[DecoderSpec, Weights, Placer, Shard], Network] = build_decoder


def open_model(settings: Settings) -> Checkpoint:
    checkpoint = open_checkpoint(settings.model, settings.revision)
    if settings.weights is None:
        return checkpoint
    return replace(checkpoint, weights=open_weights(settings.weights, checkpoint))


def open_weights(path: str, like: Checkpoint) -> Weights:
    """Other tensors for the same model, from a folder or a single file."""
    with blame(path, "weights"):
        files = _weight_files(Path(path)) if Path(path).is_dir() else [Path(path)]
        return Weights(files, like.spec.names.prefix, like.spec.names.ignored)


def open_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    with blame(model):
        folder = fetch(model, revision, DESCRIPTION_FILES)
        config = _read_config(folder)
        spec = FAMILIES[config.model_type](config)
        # Only now, so that an unsupported model is refused before its weights are downloaded.
        fetch(model, revision, ["model*.safetensors"])
        path = folder / "generation_config.json"
        generation_config = read_json(path) if path.exists() else {}
        eos = generation_config.get("eos_token_id", config.eos_token_id)
        return Checkpoint(
            folder=folder,
            spec=spec,
            dtype=config.dtype or torch.float32,
            weights=Weights(_weight_files(folder), spec.names.prefix, spec.names.ignored),
            tokenizer=_read_tokenizer(folder, config, spec.context_length),
            generation_config=generation_config,
            eos_ids=frozenset([eos] if isinstance(eos, int) else eos or []),
        )


@contextmanager
def blame(model: str, role: str = "model") -> Iterator[None]:
    # The libraries raise many types for a bad file or a failed download.
    try:
        yield
    except Exception as cause:
        reason = f"it has no {cause}" if isinstance(cause, KeyError) else str(cause)
        raise StartupError(f"cannot load {role} {model!r}: {' '.join(reason.split())}") from cause


def fetch(model: str, revision: str | None, patterns: list[str]) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists() or model.startswith(("/", ".", "~")):
        raise StartupError("it is not a folder")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                model, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
    except (OSError, ValueError) as cause:
        reason = str(cause).strip().splitlines()[0]
        raise StartupError(
            "it is not a folder, and the Hugging Face hub did not provide it. Check the name and "
            f"the revision, and set HF_TOKEN if it is private or gated. ({reason})"
        ) from cause


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except ValueError as cause:
        raise StartupError(f"{path.name} is not valid JSON: {cause}") from cause


def _read_config(folder: Path) -> Any:
    values = read_json(folder / "config.json")
    kind = values.pop("model_type", None)
    if kind not in FAMILIES:
        raise StartupError(f"its architecture {kind!r} is not one of {', '.join(FAMILIES)}")
    if values.get("quantization_config"):
        raise StartupError("quantized checkpoints are not supported")
    return make_config(kind, values)


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not index.exists():
        raise StartupError(f"it has neither model.safetensors nor {index.name}")
    return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]


def _read_tokenizer(folder: Path, config: Any, context_length: int) -> TokenizerData | None:
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        return None
    # From copies, because transformers fails on a BOM in JSON, and puts a template's in prompts.
    with TemporaryDirectory() as clean:
        for path in (path for pattern in DESCRIPTION_FILES for path in folder.glob(pattern)):
            Path(clean, path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        tokenizer = load_tokenizer(Path(clean), config)
    return TokenizerData(
        definition=tokenizer.backend_tokenizer.to_str(),
        chat_template=tokenizer.get_chat_template() if tokenizer.chat_template else None,
        special_tokens=special_tokens(tokenizer),
        context_length=context_length,
    )
