"""Opens `--draft-model`, whichever kind of drafter it is, and checks that it fits the model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nereid.devices import Device
from nereid.engine.memory import draft_pages
from nereid.engine.runners.choice import make_runner
from nereid.engine.speculation.draft_model import CATCH_UP_TOKENS, DraftModel
from nereid.engine.speculation.drafter import LevelDrafter
from nereid.engine.speculation.eagle import Eagle
from nereid.engine.speculation.medusa import Medusa
from nereid.engine.speculation.redrafter import ReDrafter
from nereid.errors import StartupError
from nereid.model.checkpoint import (
    Checkpoint,
    blame,
    have_same_tokens,
    open_checkpoint,
    read_json,
)
from nereid.model.decoder import Decoder
from nereid.model.eagle import EagleNetwork
from nereid.model.hub import fetch
from nereid.model.network import Network
from nereid.model.placer import Placer
from nereid.model.shard import WHOLE
from nereid.model.spec import DecoderSpec
from nereid.model.weights import Weights

# The first of these that finds any file is used.
WEIGHT_FILES = [
    "medusa_lm_head.safetensors",
    "medusa_lm_head.pt",
    "model*.safetensors",
    "pytorch_model*.bin",
]

# Takes the model's decoder, and the pages in its pool.
DrafterMaker = Callable[[Network, int], LevelDrafter]


def open_drafter(name: str, target: Checkpoint, device: Device) -> DrafterMaker:
    """Refuses what it can before the model's own weights are loaded."""
    wanted, trusts_code = device.settings.speculation, device.settings.trust_remote_code
    with blame(name, "draft model"):
        config = read_json(fetch(name, None, ["*.json"]) / "config.json")
        weights = _open_weights(name)
        kind = _kind(config, weights)
        if wanted not in ("auto", "off", "ngram", "jacobi", "lookahead", kind):
            raise StartupError(f"it is for --speculation {kind}, not {wanted}")
        if kind != "draft":
            _check_sizes(config, target.spec)
    small = open_checkpoint(name, None, trusts_code) if kind == "draft" else None
    if small and not have_same_tokens(small, target):
        with blame(name, "draft model"):
            raise StartupError("its vocabulary is not the model's")

    def make(decoder: Network, pages: int) -> LevelDrafter:
        with blame(name, "draft model"):
            if small:
                pages = draft_pages(device, decoder, pages, small.spec, weights.parameter_count)
                own = small.build(small.spec, small.weights, Placer(decoder.ops), WHOLE)
                runner = make_runner(device, own, pages, prompt_tokens=CATCH_UP_TOKENS)
                return DraftModel(runner, small.spec, target.spec.vocab_size)
            if not isinstance(decoder, Decoder):
                raise StartupError(f"{kind} needs a model of one of the built-in families")
            drafter: LevelDrafter
            if kind == "eagle":
                network = EagleNetwork(config, weights, decoder)
                drafter = Eagle(network, draft_pages(device, decoder, pages, network.spec, 0))
            else:
                drafter = (Medusa if kind == "medusa" else ReDrafter)(config, weights, decoder)
            weights.check_all_taken()
            return drafter

    return make


def _open_weights(name: str) -> Weights:
    files: list[Path] = []
    for pattern in WEIGHT_FILES:
        files = files or sorted(fetch(name, None, ["config.json", pattern]).glob(pattern))
    if not files:
        raise StartupError(f"it has none of {', '.join(WEIGHT_FILES)}")
    weights = Weights(files, ignored=("rotary_emb.inv_freq",))
    # Medusa's heads may be saved inside a copy of the whole model.
    for prefix in ("medusa_head.", "medusa_heads."):
        weights.keep_only(prefix)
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
