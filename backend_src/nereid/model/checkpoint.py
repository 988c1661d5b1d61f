"""Reads what describes a model: its config, its tokenizer and the list of its tensors."""

import codecs
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers
import torch
import transformers

from nereid.errors import StartupError
from nereid.model.adapter.network import Adapted, adapting
from nereid.model.adapter.survey import survey
from nereid.model.compat import load_tokenizer, make_config, special_tokens
from nereid.model.families import FAMILIES, family_spec
from nereid.model.gguf.config import read_config, read_generation_config
from nereid.model.gguf.header import Header, read_header
from nereid.model.gguf.tensors import list_tensors, main_dtype, rope_factors
from nereid.model.gguf.vocabulary import read_vocabulary
from nereid.model.hub import fetch, fetch_gguf
from nereid.model.loader import build_decoder
from nereid.model.network import Network
from nereid.model.placer import Placer
from nereid.model.shard import Shard
from nereid.model.spec import DecoderSpec
from nereid.model.weights import FLOATS, Stored, Weights, contents
from nereid.settings import Settings
from nereid.text.tokenizer import TokenizerData

DESCRIPTION_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
# In order of preference. Either may be in shards, which `<name>.index.json` lists.
WEIGHT_FILES = {
    "model.safetensors": "model*.safetensors",
    "pytorch_model.bin": "pytorch_model*.bin",
}

Build = Callable[[DecoderSpec, Weights, Placer, Shard], Network]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path  # or the GGUF file
    spec: DecoderSpec
    dtype: torch.dtype
    weights: Weights
    tokenizer: TokenizerData | None
    generation_config: dict[str, Any]
    eos_ids: frozenset[int]
    build: Build = build_decoder


def open_model(settings: Settings) -> Checkpoint:
    checkpoint = open_checkpoint(settings.model, settings.revision, settings.trust_remote_code)
    if settings.weights is None:
        return checkpoint
    return replace(checkpoint, weights=open_weights(settings.weights, checkpoint))


def open_weights(path: str, like: Checkpoint) -> Weights:
    """Other tensors for the same model, from a folder or a single file."""
    with blame(path, "weights"):
        local = Path(path).expanduser()
        if local.is_dir():
            return _weights(_folder_tensors(local), like.spec)
        if local.suffix == ".gguf":
            return _weights(list_tensors(read_header(local.name, local.with_name)), like.spec)
        return _weights(contents(local), like.spec)


def open_checkpoint(
    model: str, revision: str | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    with blame(model):
        if model.endswith(".gguf") and not Path(model).expanduser().is_dir():
            return _open_gguf(fetch_gguf(model, revision))
        folder = fetch(model, revision, DESCRIPTION_FILES + ["*.py"] * trust_remote_code)
        config = _read_config(folder, trust_remote_code)
        spec, build = _describe(config, trust_remote_code)
        # Only now, so that an unsupported model is refused before its weights are downloaded.
        for pattern in WEIGHT_FILES.values():
            if any(fetch(model, revision, ["config.json", pattern]).glob(pattern)):
                break
        path = folder / "generation_config.json"
        generation_config = read_json(path) if path.exists() else {}
        eos = generation_config.get("eos_token_id", getattr(config, "eos_token_id", None))
        if config.dtype and config.dtype not in FLOATS.values():
            raise StartupError(f"the dtype in config.json, {config.dtype}, is not a plain float")
        return Checkpoint(
            folder=folder,
            spec=spec,
            dtype=config.dtype or torch.float32,
            weights=_weights(_folder_tensors(folder), spec),
            tokenizer=_read_tokenizer(folder, config, spec.context_length, trust_remote_code),
            generation_config=generation_config,
            eos_ids=_eos_ids(eos),
            build=build,
        )


def have_same_tokens(one: Checkpoint, other: Checkpoint) -> bool:
    """Added tokens aside, in which a base model and its chat version may differ."""
    if not (one.tokenizer and other.tokenizer):
        return one.spec.vocab_size == other.spec.vocab_size
    first, second = (
        tokenizers.Tokenizer.from_str(data.definition).get_vocab(False)
        for data in (one.tokenizer, other.tokenizer)
    )
    # A GGUF file lists added tokens and padding with the rest.
    return bool(first.items() <= second.items() or second.items() <= first.items())


def _eos_ids(given: object) -> frozenset[int]:
    ids: list[Any] = given if isinstance(given, list) else [] if given is None else [given]
    if not all(isinstance(each, int) for each in ids):
        raise StartupError(f"eos_token_id = {given!r} is not a number or a list of numbers")
    return frozenset(ids)


def _open_gguf(header: Header) -> Checkpoint:
    values = read_config(header, rope_factors(header))
    config = make_config(values.pop("model_type"), values)
    spec = family_spec(config)
    spec = replace(spec, names=replace(spec.names, transposed=False))
    weights = _weights(list_tensors(header), spec)
    tokenizer, eos_ids = read_vocabulary(header, spec.context_length)
    return Checkpoint(
        folder=header.path,
        spec=spec,
        dtype=main_dtype(header),
        weights=weights,
        tokenizer=tokenizer,
        generation_config=read_generation_config(header),
        eos_ids=frozenset(eos_ids),
    )


@contextmanager
def blame(model: str, role: str = "model") -> Iterator[None]:
    # The libraries raise many types for a bad file or a failed download.
    try:
        yield
    except Exception as cause:
        reason = f"it has no {cause}" if isinstance(cause, KeyError) else str(cause)
        raise StartupError(f"cannot load {role} {model!r}: {' '.join(reason.split())}") from cause


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as cause:
        raise StartupError(f"{path.name} is not valid JSON: {cause}") from cause


def _read_config(folder: Path, trust_remote_code: bool) -> Any:
    values = read_json(folder / "config.json")
    kind, has_code = values.pop("model_type", None), "AutoConfig" in values.get("auto_map", {})
    if values.get("quantization_config"):
        raise StartupError(
            "config.json has a quantization_config, and only GGUF files may come quantized; "
            "use one, or the original with --quantize"
        )
    if kind not in FAMILIES and has_code and trust_remote_code:
        with _clean_copy(folder) as clean:
            config = transformers.AutoConfig.from_pretrained(clean, trust_remote_code=True)
        config.name_or_path = folder  # where the model's code will be looked for
        return config
    if kind not in transformers.CONFIG_MAPPING:
        hint = "; its own code runs only with --trust-remote-code" if has_code else ""
        raise StartupError(f"transformers lacks the architecture {kind!r} in config.json{hint}")
    values.pop("auto_map", None)
    try:
        return make_config(kind, values)
    except Exception as cause:
        raise StartupError(f"config.json is not valid: {cause}") from cause


def _describe(config: Any, trust_remote_code: bool) -> tuple[DecoderSpec, Build]:
    if config.model_type in FAMILIES:
        return family_spec(config), build_decoder
    with adapting(config):
        found = survey(config, trust_remote_code)
    return found.spec, partial(Adapted, found)


def _folder_tensors(folder: Path) -> list[Stored]:
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return contents(folder / name)
        if (index := folder / f"{name}.index.json").exists():
            return _sharded_tensors(index)
    raise StartupError(f"it has no {' or '.join(WEIGHT_FILES)}, nor an index of their shards")


def _sharded_tensors(index: Path) -> list[Stored]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise StartupError(f"{index.name} has no weight_map")
    found = []
    for name in sorted(set(places.values())):
        if Path(name).name != name or not (index.parent / name).is_file():
            raise StartupError(f"{index.name} names {name}, which is not in its folder")
        own = contents(index.parent / name)
        held, listed = {each.key for each in own}, {k for k, v in places.items() if v == name}
        for key in sorted(listed - held):
            raise StartupError(f"{name} lacks {key}, which {index.name} puts there")
        for key in sorted(held - listed):
            raise StartupError(f"{name} holds {key}, which {index.name} does not put there")
        found += own
    return found


def _weights(tensors: list[Stored], spec: DecoderSpec) -> Weights:
    for stored in tensors:
        # Their scales would be elsewhere, so casting them gives nonsense.
        if stored.key.endswith("weight") and stored.dtype not in FLOATS.values():
            raise StartupError(f"{stored.key} in {stored.path.name} is quantized ({stored.dtype})")
    return Weights(tensors, spec.names.prefix, spec.names.ignored)


@contextmanager
def _clean_copy(folder: Path) -> Iterator[Path]:
    """Because transformers fails on a BOM in JSON, and puts a template's in prompts."""
    with TemporaryDirectory() as clean:
        for path in (path for each in [*DESCRIPTION_FILES, "*.py"] for path in folder.glob(each)):
            Path(clean, path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        yield Path(clean)


def _read_tokenizer(
    folder: Path, config: Any, context_length: int, trust_remote_code: bool
) -> TokenizerData | None:
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        return None
    with _clean_copy(folder) as clean:
        try:
            if trust_remote_code:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    clean, config=config, trust_remote_code=True
                )
            else:
                tokenizer = load_tokenizer(clean, config)
        except Exception as cause:
            for path in sorted(clean.glob("*.json")):
                read_json(path)  # names a damaged one, as transformers does not
            raise StartupError(f"its tokenizer's files cannot be read: {cause}") from cause
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise StartupError("its tokenizer is written in Python; give it a tokenizer.json")
    return TokenizerData(
        definition=tokenizer.backend_tokenizer.to_str(),
        chat_template=tokenizer.get_chat_template() if tokenizer.chat_template else None,
        special_tokens=special_tokens(tokenizer),
        context_length=context_length,
    )
