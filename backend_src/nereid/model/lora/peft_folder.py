"""Reads a LoRA adapter as PEFT saves it: its config, and the list of its tensors."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from nereid.errors import StartupError
from nereid.model.files import list_file_tensors, read_json
from nereid.model.spec import TensorNames
from nereid.model.weights.stored import FLOATS, StoredTensor

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# With any of these set, an adapter is more than a low-rank term for each token and projection.
UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "a fully trained module",
    "trainable_token_indices": "a trained embedding",
    "lora_bias": "a trained bias",
    "target_parameters": "an adapter of experts",
    "layer_replication": "a replicated layer",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
}
# These initializations also change the base model's weights.
CHANGING_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class ModuleAdapter(NamedTuple):
    """One module's LoRA matrices, with which its weight gains scale * up @ down."""

    down: StoredTensor  # [rank, inputs]
    up: StoredTensor  # [outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.down.shape[0]


def read_adapter(folder: Path, names: TensorNames) -> dict[str, ModuleAdapter]:
    """Lists an adapter's modules, by the names that the decoder has for them."""
    config = _read_config(folder / "adapter_config.json")
    file = next((name for name in WEIGHT_FILES if (folder / name).exists()), WEIGHT_FILES[0])
    pairs: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for stored in list_file_tensors(folder / file):
        found = TENSOR_NAME.fullmatch(stored.key)
        if not found or len(stored.shape) != 2 or stored.dtype not in FLOATS.values():
            raise StartupError(
                f"{stored.key:.200} is not supported: only projections' lora_A and lora_B are"
            )
        pairs[found[1]][found[2]] = stored
    if not pairs:
        raise StartupError(f"{file} has no tensors")
    return {_own_name(module, names): _module(module, pairs[module], config) for module in pairs}


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise StartupError(f"{path.name} is missing")
    config = read_json(path)
    if config.get("peft_type") != "LORA":
        raise StartupError(f"peft_type = {config.get('peft_type')!r:.60}: only LORA is supported")
    for key, what in UNSUPPORTED.items():
        if config.get(key):
            raise StartupError(f"{key} = {config[key]!r:.60}: {what} is not supported")
    if config.get("bias", "none") != "none":
        raise StartupError(f"bias = {config['bias']!r:.60}: a trained bias is not supported")
    if str(start := config.get("init_lora_weights")).lower().startswith(CHANGING_THE_BASE):
        raise StartupError(
            f"init_lora_weights = {start!r:.60} changes the base model; convert the adapter to "
            "plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )
    return config


def _module(module: str, pair: dict[str, StoredTensor], config: dict[str, Any]) -> ModuleAdapter:
    for missing in sorted({"A", "B"} - pair.keys()):
        raise StartupError(f"{module:.200} has no lora_{missing}")
    rank = _setting_for(module, config.get("rank_pattern"), config.get("r", 8))
    alpha = _setting_for(module, config.get("alpha_pattern"), config.get("lora_alpha", 8))
    for key, value in (("r", rank), ("lora_alpha", alpha)):
        if not isinstance(value, int | float):
            raise StartupError(f"{key} = {value!r:.60} in adapter_config.json is not a number")
    if not pair["A"].shape[0] == pair["B"].shape[1] == rank > 0:
        raise StartupError(
            f"{module:.200} has rank {pair['A'].shape[0]}, but adapter_config.json gives it {rank}"
        )
    scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
    return ModuleAdapter(pair["A"], pair["B"], scale)


def _setting_for(module: str, patterns: dict[str, Any] | None, default: Any) -> Any:
    """Gives the value of the first pattern that matches the end of the module's name."""
    matching = (v for k, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({k})", module))
    return next(matching, default)


def _own_name(module: str, names: TensorNames) -> str:
    return names.renamed(f"{module.removeprefix(names.prefix)}.weight").removesuffix(".weight")
