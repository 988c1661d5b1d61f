"""Opens a model: its description, its tokenizer and the list of its tensors. No value is read."""

import sys
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
from msgspec import structs

from nereid.errors import StartupError
from nereid.model.chat_templates import with_chat_template
from nereid.model.decoder import build_decoder
from nereid.model.differences import config_differences, spec_differences
from nereid.model.failures import blame
from nereid.model.families import FAMILIES, family_spec
from nereid.model.families.configs import make_config
from nereid.model.files import list_file_tensors, read_json
from nereid.model.folder import Folder, scheme_in
from nereid.model.gguf.config import read_config, read_generation_config
from nereid.model.gguf.header import Header, read_header
from nereid.model.gguf.tensors import list_tensors, main_dtype
from nereid.model.gguf.vocabulary import read_vocabulary
from nereid.model.hub import fetch_gguf
from nereid.model.network import Network
from nereid.model.quantized.scheme import Scheme, take_scheme
from nereid.model.quantized.tensors import join_quantized
from nereid.model.shard import Shard
from nereid.model.spec import DecoderSpec
from nereid.model.transformers_fallback.network import TransformersNetwork, explaining_failures
from nereid.model.transformers_fallback.probe import probe_model
from nereid.model.vision import Vision
from nereid.model.weights.plan import LoadPlan, Placer
from nereid.model.weights.policy import PlacementPolicy
from nereid.model.weights.stored import FLOATS, StoredTensor, Weights
from nereid.ops.interface import Ops
from nereid.settings import Settings, user_path
from nereid.text.tokenizer import TokenizerData

Build = Callable[[DecoderSpec, Weights, Placer, Shard], Network]


@dataclass(frozen=True)
class Checkpoint:
    """An opened model, whose weights have been listed and not yet read."""

    folder: Path  # or the GGUF file
    spec: DecoderSpec
    dtype: torch.dtype
    weights: Weights
    tokenizer: TokenizerData | None
    generation_config: dict[str, Any]
    eos_ids: frozenset[int]
    build: Build = build_decoder
    # The config.json of a model that runs as transformers' modules. Its spec gives only sizes.
    fallback_config: dict[str, Any] | None = None
    scheme: Scheme | None = None  # of a folder that comes quantized
    vision: Vision | None = None  # set if images are served

    def plan(self, ops: Ops, policy: PlacementPolicy, shard: Shard) -> LoadPlan:
        """Checks every tensor's name and shape, and leaves them all unclaimed."""
        plan = LoadPlan(ops, policy)
        self.build(self.spec, copy(self.weights), plan, shard)
        return plan

    def require_family(self, asker: str) -> None:
        if self.fallback_config:
            raise StartupError(f"{asker} needs a model of one of the built-in families")

    def within_context(self, settings: Settings) -> "Checkpoint":
        """Applies `--context-length` to the spec and the tokenizer."""
        length, most = settings.context_length, self.spec.context_length
        if length and length > most:
            raise StartupError(f"--context-length {length} is over the model's, {most}")
        spec, tokenizer = replace(self.spec, context_length=length or most), self.tokenizer
        if tokenizer:
            longest = sys.maxsize if settings.attention_window else spec.context_length
            tokenizer = structs.replace(tokenizer, context_length=longest)
        return replace(self, spec=spec, tokenizer=tokenizer)

    def has_tokens_of(self, other: "Checkpoint") -> bool:
        """Compares vocabularies without added tokens, in which a chat model may differ."""
        if not (self.tokenizer and other.tokenizer):
            return self.spec.vocab_size == other.spec.vocab_size
        first, second = (
            tokenizers.Tokenizer.from_str(data.definition).get_vocab(False)
            for data in (self.tokenizer, other.tokenizer)
        )
        # A GGUF file lists added tokens and padding with the rest.
        return bool(first.items() <= second.items() or second.items() <= first.items())


def open_model(settings: Settings) -> Checkpoint:
    checkpoint = open_checkpoint(settings.model, settings.revision, settings.trust_remote_code)
    if settings.chat_template and checkpoint.tokenizer:
        tokenizer = with_chat_template(checkpoint.tokenizer, settings.chat_template)
        checkpoint = replace(checkpoint, tokenizer=tokenizer)
    if settings.weights is None:
        return checkpoint
    return replace(checkpoint, weights=open_weights(settings.weights, checkpoint))


def open_checkpoint(
    model: str, revision: str | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    with blame(model):
        if is_gguf(model):
            return open_gguf(fetch_gguf(model, revision))
        return open_folder(Folder(model, revision, trust_remote_code))


def open_weights(path: str, like: Checkpoint) -> Weights:
    """Opens other tensors for the same model, from a folder or a single file."""
    local = user_path(path)
    with blame(path, "weights"):
        if is_gguf(path):
            header = read_header(local.name, local.with_name)
            tensors, other, scheme = list_tensors(header), open_gguf(header), None
            described_in, differences = local, spec_differences(like.spec, other.spec)
            differences += [] if other.has_tokens_of(like) else ["vocabulary"]
        else:
            tensors = Folder(str(local)).tensors if local.is_dir() else list_file_tensors(local)
            described_in = (local if local.is_dir() else local.parent) / "config.json"
            scheme = scheme_in(described_in.parent) if described_in.exists() else like.scheme
            differences = _config_differences(like, described_in)
        if differences:
            raise StartupError(
                f"{described_in.name} describes another architecture: it differs in "
                + ", ".join(differences)
            )
        return _weights(tensors, like.spec, scheme)


def is_gguf(name: str) -> bool:
    return name.endswith(".gguf") and not user_path(name).is_dir()


def open_folder(folder: Folder) -> Checkpoint:
    config, scheme, fallback_config = folder.read_config(), scheme_in(folder.path), None
    build: Build = build_decoder
    if config.model_type in FAMILIES:
        spec = family_spec(config)
    else:
        with explaining_failures(config):
            probe = probe_model(config, folder.trusts_code)
        spec, build = probe.spec, partial(TransformersNetwork, probe)
        fallback_config = _plain_config(folder.path / "config.json")
    path = folder.path / "generation_config.json"
    generation_config = read_json(path) if path.exists() else {}
    eos = generation_config.get("eos_token_id", getattr(config, "eos_token_id", None))
    if config.dtype and config.dtype not in FLOATS.values():
        raise StartupError(f"the dtype in config.json, {config.dtype}, is not a plain float")
    # Only now, so that an unsupported model is refused before its weights are downloaded.
    weights = _weights(folder.tensors, spec, scheme)
    tokenizer = folder.read_tokenizer(config, spec.context_length)
    return Checkpoint(
        folder=folder.path,
        spec=spec,
        dtype=config.dtype or torch.float32,
        weights=weights,
        tokenizer=tokenizer,
        generation_config=generation_config,
        eos_ids=_eos_ids(eos) | (frozenset() if path.exists() else _end_of_turn(tokenizer)),
        build=build,
        fallback_config=fallback_config,
        scheme=scheme,
    )


def open_gguf(header: Header) -> Checkpoint:
    values = read_config(header)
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


def _plain_config(path: Path) -> dict[str, Any]:
    """Reads a config.json without its quantization, which is no part of the architecture."""
    values = read_json(path)
    take_scheme(values, path.parent)
    return values


def _config_differences(served: Checkpoint, path: Path) -> list[str]:
    if not path.exists():
        return []
    values = _plain_config(path)
    if served.fallback_config:
        return config_differences(served.fallback_config, values)
    if (kind := values.pop("model_type", None)) not in FAMILIES:
        return ["model_type"]
    return spec_differences(served.spec, family_spec(make_config(kind, values)))


def _end_of_turn(data: TokenizerData | None) -> frozenset[int]:
    """A chat model without a generation config may name only the end of a text in config.json."""
    if not (data and data.chat_template and "eos_token" in data.special_tokens):
        return frozenset()
    tokenizer = tokenizers.Tokenizer.from_str(data.definition)
    return _eos_ids(tokenizer.token_to_id(data.special_tokens["eos_token"]))


def _eos_ids(given: object) -> frozenset[int]:
    ids: list[Any] = given if isinstance(given, list) else [] if given is None else [given]
    if not all(isinstance(each, int) for each in ids):
        raise StartupError(f"eos_token_id = {given!r} is not a number or a list of numbers")
    return frozenset(ids)


def _weights(
    tensors: list[StoredTensor], spec: DecoderSpec, scheme: Scheme | None = None
) -> Weights:
    joined = join_quantized(tensors, scheme)
    return Weights(joined, spec.names.prefix, spec.names.ignored, scheme)
