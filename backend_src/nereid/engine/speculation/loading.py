"""Opens `--draft-model`, and checks that it fits the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nereid.devices import Device
from nereid.engine.memory import DrafterFootprint, PoolSize
from nereid.engine.runners.factory import make_runner
from nereid.engine.speculation.draft_model import CATCH_UP_TOKENS, DraftModel
from nereid.engine.speculation.drafter import LevelDrafter
from nereid.engine.speculation.eagle import Eagle
from nereid.engine.speculation.medusa import Medusa
from nereid.engine.speculation.redrafter import ReDrafter
from nereid.errors import StartupError
from nereid.model.checkpoint import Checkpoint, is_gguf, open_folder, open_gguf
from nereid.model.decoder import Decoder
from nereid.model.eagle import EagleNetwork, eagle_spec
from nereid.model.failures import blame
from nereid.model.files import list_file_tensors, read_json
from nereid.model.folder import Folder, scheme_in
from nereid.model.hub import fetch_gguf
from nereid.model.network import Network
from nereid.model.shard import WHOLE
from nereid.model.spec import DecoderSpec
from nereid.model.weights.fill import DirectFill
from nereid.model.weights.stored import Weights

KINDS = ("draft", "medusa", "eagle", "redrafter")
MEDUSA_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
# Medusa's heads may be saved inside a copy of the whole model.
MEDUSA_PREFIXES = ("medusa_head.", "medusa_heads.")


@dataclass(frozen=True)
class OpenedDrafter:
    """A drafter that has been checked, and is loaded after the model's own weights."""

    name: str
    kind: str
    footprint: DrafterFootprint
    make: Callable[[Network, PoolSize], LevelDrafter]  # takes the size of its own pools

    def load(self, model: Network, model_pool: PoolSize) -> LevelDrafter:
        tables = len(spec.cache.tables) if (spec := self.footprint.spec) else 0
        pages = model_pool.pages // len(model.spec.cache.tables) * tables
        with blame(self.name, "draft model"):
            return self.make(model, model_pool._replace(pages=pages))


def open_drafter(name: str, target: Checkpoint, device: Device) -> OpenedDrafter:
    with blame(name, "draft model"):
        opened = _open(name, target, device)
        if (wanted := device.settings.speculation) in KINDS and wanted != opened.kind:
            raise StartupError(f"it is for --speculation {opened.kind}, not {wanted}")
        return opened


def _open(name: str, target: Checkpoint, device: Device) -> OpenedDrafter:
    if is_gguf(name):
        return _small_model(name, open_gguf(fetch_gguf(name, None)), target, device)
    folder = Folder(name, trusts_code=device.settings.trust_remote_code)
    scheme = scheme_in(folder.path)  # refuses an unknown one before the weights are downloaded
    config, weights = read_json(folder.path / "config.json"), _open_weights(folder)
    if (kind := _kind(config, weights)) == "draft":
        return _small_model(name, open_folder(folder), target, device)
    if scheme:
        raise StartupError(f"quantized {kind} weights are not supported")
    target.require_family(kind)
    _check_sizes(config, target.spec)

    def make(model: Network, pool: PoolSize) -> LevelDrafter:
        assert isinstance(model, Decoder)
        drafter: LevelDrafter
        if kind == "eagle":
            drafter = Eagle(EagleNetwork(config, weights, model), pool.pages)
        else:
            drafter = (Medusa if kind == "medusa" else ReDrafter)(config, weights, model)
        weights.check_all_taken()
        return drafter

    spec = eagle_spec(config, target.spec) if kind == "eagle" else None
    return OpenedDrafter(name, kind, DrafterFootprint(weights.parameter_count, spec), make)


def _small_model(name: str, small: Checkpoint, target: Checkpoint, device: Device) -> OpenedDrafter:
    if not small.has_tokens_of(target):
        raise StartupError("its vocabulary is not the model's")
    length = min(small.spec.context_length, target.spec.context_length)
    spec = replace(small.spec, context_length=length, mtp=None)

    def make(model: Network, pool: PoolSize) -> LevelDrafter:
        network = small.build(spec, small.weights, DirectFill(model.ops), WHOLE)
        runner = make_runner(device, network, pool, prompt_tokens=CATCH_UP_TOKENS)
        return DraftModel(runner, spec, target.spec.vocab_size)

    return OpenedDrafter(name, "draft", DrafterFootprint(small.weights.parameter_count, spec), make)


def _open_weights(folder: Folder) -> Weights:
    heads = next((path for name in MEDUSA_FILES for path in folder.download(name)), None)
    weights = Weights(
        list_file_tensors(heads) if heads else folder.tensors, "", ("rotary_emb.inv_freq",)
    )
    for prefix in MEDUSA_PREFIXES:
        if own := {name: name.removeprefix(prefix) for name in weights if name.startswith(prefix)}:
            weights.keep_as(own)
    return weights


def _kind(config: dict[str, Any], weights: Weights) -> str:
    if config.get("model_type") == "recurrent_drafting_drafter":
        return "redrafter"
    if "fc.weight" in weights or "draft_vocab_size" in config:
        return "eagle"
    has_heads = "0.0.linear.weight" in weights or "blocks.0.layers.0.weight" in weights
    return "medusa" if has_heads or "medusa_num_heads" in config else "draft"


def _check_sizes(config: dict[str, Any], target: DecoderSpec) -> None:
    sizes = config | config.get("transformer_layer_config", {})
    sizes["hidden_size"] = config.get("target_hidden_size") or sizes.get("hidden_size")
    for name in ("hidden_size", "vocab_size"):
        if sizes.get(name) not in (None, own := getattr(target, name)):
            raise StartupError(f"it is for a model of {name} {sizes[name]}, and this one has {own}")
