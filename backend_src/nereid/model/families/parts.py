"""Reads the parts of a config that several families have."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from transformers import PretrainedConfig

from nereid.errors import StartupError
from nereid.model.compat import scaled_rope
from nereid.model.spec import DecoderSpec, MixtureSpec, Rope
from nereid.ops.interface import Activation

# Some configs give a huge number for no limit, and the rope has a table of every position.
LONGEST_CONTEXT = 1 << 22
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def require(config: PretrainedConfig, **honoured: object) -> None:
    """Each of these must be absent, or have the one value that is honoured."""
    for name, value in honoured.items():
        if (given := getattr(config, name, None)) not in (None, value):
            raise StartupError(f"{name} = {given!r} in its config is not supported")


def positive(config: PretrainedConfig, name: str) -> Any:
    """Or None. transformers takes 0 at its word, where the ops would take it for none."""
    if (given := getattr(config, name)) is not None and given <= 0:
        raise StartupError(f"{name} = {given!r} in its config is not supported")
    return given


def sliding_layers(config: PretrainedConfig) -> list[bool]:
    for kind in set(config.layer_types) - {"sliding_attention", "full_attention"}:
        raise StartupError(f"{kind!r} in its config's layer_types is not supported")
    return [kind == "sliding_attention" for kind in config.layer_types]


def with_windows(spec: DecoderSpec, config: PretrainedConfig, sliding: list[bool]) -> DecoderSpec:
    window = positive(config, "sliding_window") if any(sliding) else None
    layers = (
        replace(layer, window=window and min(window, LONGEST_CONTEXT)) if slides else layer
        for layer, slides in zip(spec.layers, sliding, strict=True)
    )
    return replace(spec, layers=tuple(layers))


def with_experts(spec: DecoderSpec, mixture: MixtureSpec, sparse: Iterable[int]) -> DecoderSpec:
    routing, sparse = mixture.routing, set(sparse)
    if not sparse:
        return spec
    size, rest = divmod(mixture.count, routing.groups)
    if rest or size < routing.group_top or routing.chosen_groups > routing.groups:
        raise StartupError(
            f"n_group = {routing.groups} and topk_group = {routing.chosen_groups} in its config "
            f"do not suit {mixture.count} experts"
        )
    if not 0 < (routing.chosen or 0) <= (most := size * routing.chosen_groups):
        raise StartupError(
            f"num_experts_per_tok = {routing.chosen} in its config is not 1 to {most}"
        )
    layers = (replace(layer, is_sparse=i in sparse) for i, layer in enumerate(spec.layers))
    return replace(spec, layers=tuple(layers), mixture=mixture)


def activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise StartupError(f"activation {name!r} is not one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def rope(
    config: PretrainedConfig, head_dim: int, layer_type: str | None = None
) -> tuple[Rope, int]:
    """The rotation, and the context length within which it holds.

    Past their original length, `dynamic` and `longrope` change the rotation of tokens that are
    already cached, so the context ends there.
    """
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise StartupError("a partial_rotary_factor other than 1 is not supported")
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return Rope(1 / parameters["rope_theta"] ** exponents, 1), config.max_position_embeddings
    if kind not in ("linear", "llama3", "yarn", "dynamic", "longrope"):
        raise StartupError(f"rope type {kind!r} is not supported")
    length = config.max_position_embeddings
    if kind == "longrope":
        length = parameters["original_max_position_embeddings"]
    elif kind == "yarn" and parameters.get("factor"):
        # Qwen's instructions add the scaling and leave max_position_embeddings as it was.
        scaled = parameters["factor"] * parameters["original_max_position_embeddings"]
        length = max(length, int(scaled))
    return Rope(*scaled_rope(config, layer_type)), length
