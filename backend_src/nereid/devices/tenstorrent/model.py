"""tt_transformers' whole model on a mesh of chips. Tokens go in and logits come out.

It is built from the classes under its vLLM adapter, because that adapter imports vLLM.
"""

import os
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nereid.devices.tenstorrent.device import Tenstorrent
from nereid.errors import StartupError
from nereid.model.checkpoint import Checkpoint
from nereid.model.failures import blame
from nereid.model.families import PLAIN_FAMILIES
from nereid.model.files import read_json
from nereid.model.layers.attention import AttentionSpec
from nereid.settings import Settings, user_path

BLOCK_SIZE = 64


class WholeModel:
    """Page tables name blocks. Block 0 takes the writes of padding, so no request may have it."""

    def __init__(self, device: Tenstorrent, checkpoint: Checkpoint) -> None:
        settings, spec = device.settings, checkpoint.spec
        _check_model(settings, checkpoint)
        attention = spec.find(AttentionSpec)[0]
        self.rows = _power_of_two(settings.batch_size)
        self._mesh_owner, self._model_name = device, settings.model
        self._block_shape = (
            attention.kv_heads // settings.tensor_parallel,
            BLOCK_SIZE,
            attention.head_dim,
        )
        self.block_bytes = 2 * len(spec.layers) * int(np.prod(self._block_shape)) * 2  # at most
        self._traces = device.graphs == "replay"
        self._traces_prompts = self._traces and settings.graph_prompts
        self.warm_up_steps = 4 if self._traces else 2
        # It tunes itself by the last part of this name, which for a hub's snapshot is a hash.
        is_folder = user_path(settings.model).is_dir()
        os.environ["HF_MODEL"] = str(checkpoint.folder.resolve()) if is_folder else settings.model
        with blame(settings.model):
            self._build(spec.context_length)
        capabilities = getattr(self._generator, "model_capabilities", {})
        # Attention on top of a prefix is a kernel of its own, which is not known to have windows.
        self.reuses_prefixes = bool(capabilities.get("supports_prefix_caching")) and not any(
            spec.cache.windows
        )

    def _build(self, context_length: int) -> None:
        precision, mesh = _vendor("model_config").DecodersPrecision.accuracy, self._mesh_owner.mesh
        dtype = import_module("ttnn").bfloat8_b
        self._args = _vendor("model_config").ModelArgs(
            mesh,
            instruct="instruct" in self._model_name.lower(),
            max_batch_size=self.rows,
            # It pads a prompt to 128, to 1024 or to a power of two, and that too must fit.
            max_seq_len=max(1024, _power_of_two(context_length)),
            optimizations=lambda args: precision(args.n_layers, args.model_name),
        )
        model = _vendor("model").Transformer(
            args=self._args,
            mesh_device=mesh,
            dtype=dtype,
            state_dict=self._args.load_state_dict(),
            weight_cache_path=self._args.weight_cache_path(dtype),
            use_paged_kv_cache=True,
        )
        self._generator = _vendor("generator").Generator([model], [self._args], mesh)

    def allocate(self, blocks: int) -> None:
        ttnn, mesh = import_module("ttnn"), self._mesh_owner.mesh
        zeros = torch.zeros(blocks, *self._block_shape, dtype=torch.bfloat16)
        group = _vendor("model_config").TensorGroup.KV_CACHE

        def half_of(layer: int) -> Any:
            dtype = self._args.optimizations.get_tensor_dtype(decoder_id=layer, tensor=group)
            return ttnn.as_tensor(
                zeros,
                dtype=ttnn.bfloat8_b if dtype is None else dtype,
                layout=ttnn.TILE_LAYOUT,
                device=mesh,
                memory_config=ttnn.DRAM_MEMORY_CONFIG,
                mesh_mapper=ttnn.ReplicateTensorToMesh(mesh),
            )

        with blame(self._model_name):
            self._cache = [[[half_of(n), half_of(n)] for n in range(self._args.n_layers)]]

    def warm(self, step: int, table_width: int) -> None:
        """Runs prefill and decode untraced, then both traced: compiling would disturb a trace."""
        is_traced, decodes = step >= 2, step % 2
        common = {"kv_cache": self._cache, "enable_trace": is_traced, "can_sample_on_device": False}
        with blame(self._model_name):
            if decodes:
                self._generator.warmup_model_decode(
                    max_batch_size=self.rows, num_blocks=table_width, **common
                )
            elif self._traces_prompts or not is_traced:
                self._generator.already_warmed_up_prefill = False
                self._generator.warmup_model_prefill(**common)

    def prefill(self, row: int, tokens: list[int], cached: int, table: Tensor) -> Tensor:
        """The last token's logits. `tokens` includes the cached ones, which fill whole blocks."""
        logits: Tensor = self._generator.prefill_forward_text(
            tokens=torch.tensor([tokens], dtype=torch.int32),
            page_table=table[None],
            kv_cache=self._cache,
            prompt_lens=np.array([len(tokens)]),
            start_pos=np.array([cached]),
            empty_slots=[row],
            enable_trace=self._traces_prompts,
            warmup_prefill=False,
        )
        return logits[0, 0]

    def decode(self, tokens: Tensor, positions: Tensor, tables: Tensor) -> Tensor:
        """Every row's logits. An idle row is at position -1."""
        reloads = {}
        if getattr(self._generator, "decode_input_update_contract", 0) == 1:
            reloads = {"reload_inputs": True, "reload_page_table": False}
            reloads |= {"reload_sampling_params": False, "reset_sampling_state": False}
        result = self._generator.decode_forward(
            tokens=tokens[:, None],
            start_pos=positions,
            page_table=tables,
            kv_cache=self._cache,
            enable_trace=self._traces,
            read_from_device=True,
            **reloads,
        )
        logits: Tensor = result[0] if isinstance(result, tuple) else result
        return logits[:, 0]


def _vendor(module: str) -> Any:
    try:
        return import_module(f"models.tt_transformers.tt.{module}")
    except ImportError as cause:
        raise StartupError(f"tt needs a checkout of tt-metal on PYTHONPATH ({cause})") from None


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _check_model(settings: Settings, checkpoint: Checkpoint) -> None:
    if checkpoint.folder.is_file():
        raise StartupError("tt cannot read GGUF files")
    if checkpoint.scheme:
        raise StartupError("tt cannot read quantized checkpoints")
    spec, family = checkpoint.spec, read_json(checkpoint.folder / "config.json")["model_type"]
    if family not in PLAIN_FAMILIES:
        raise StartupError(f"tt cannot run {family} models: it has {', '.join(PLAIN_FAMILIES)}")
    kv_heads = spec.find(AttentionSpec)[0].kv_heads
    if kv_heads % (chips := settings.tensor_parallel):
        raise StartupError(f"--tensor-parallel {chips} does not divide {kv_heads} KV heads")
    window = min(each or spec.context_length for each in spec.cache.windows)
    if window < spec.context_length:
        raise StartupError(f"tt cannot slide the model's window: set --context-length {window}")
