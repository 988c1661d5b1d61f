"""FP8 through Intel's Neural Compressor: one run measures, and later ones convert."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from nereid.devices.environment import with_variables
from nereid.devices.gaudi.ops import ModuleMatrix
from nereid.errors import StartupError
from nereid.model.decoder import Decoder
from nereid.model.layers.base import LayerContext, Sublayer
from nereid.model.layers.block import Block, Layer
from nereid.ops.interface import PAGE_SIZE, Matrix, Ops

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class Fp8:
    def __init__(self, path: str) -> None:
        self._path, self._core = path, import_module("habana_frameworks.torch.core")
        with self._blamed():
            self._library = import_module("neural_compressor.torch.quantization")
            self._config = self._library.FP8Config.from_json_file(path)
            self.measures: bool = self._config.measure
            if not (self.measures or self._config.quantize):
                raise ValueError('its "mode" must be MEASURE or QUANTIZE')
            if (dtype := DTYPES.get(self._config.hp_dtype.lower())) is None:
                raise ValueError(f'its "hp_dtype" must be one of {", ".join(DTYPES)}')
        self.dtype = dtype
        self._layers = nn.ModuleList()
        self._model = nn.ModuleDict({"layers": self._layers})
        self._is_padding = torch.tensor(False)
        # This must come before any weight is placed. Older releases have the second name.
        (getattr(self._core, "hpu_inference_set_env", None) or self._core.hpu_set_inference_env)()

    def apply(self, decoder: Decoder) -> Decoder:
        if decoder.spec.cache.state_values:
            raise StartupError("QUANT_CONFIG is not for a model with recurrent layers")
        # The layers are replaced in place, so that each weight is freed as it is converted.
        decoder.layers[:] = map(self._with_modules, decoder.layers)
        shard = decoder.shard
        # With no process group yet, only these give each rank a file of measurements of its own.
        place = {"LOCAL_RANK": str(shard.rank), "WORLD_SIZE": str(shard.count)}
        change = self._library.prepare if self.measures else self._library.convert
        with self._blamed(), with_variables(place if shard.count > 1 else {}):
            change(self._model, self._config)
        self._model.requires_grad_(False)
        self._core.hpu_initialize(self._model, mark_only_scales_as_const=True)
        return self._without_padding(decoder) if self.measures else decoder

    def save(self) -> None:
        if self.measures:
            self._library.finalize_calibration(self._model)

    def _with_modules(self, layer: Layer) -> Layer:
        """Each matrix of its sublayers becomes a module, named after its field."""
        parent = nn.ModuleDict()
        self._layers.append(parent)

        def converted(name: str, part: Any) -> Any:
            if isinstance(part, Layer | Block | Sublayer):
                fields = {field: converted(field, value) for field, value in vars(part).items()}
                return type(part)(**fields)
            if name in ("blocks", "branches"):
                return tuple(converted("", block) for block in part)
            if not isinstance(part, Matrix):
                return part
            # Modules are picked by their class's name, so a subclass would be passed over.
            linear = parent[name] = nn.Linear(part.inputs, part.outputs, bias=False, device="meta")
            linear.weight = nn.Parameter(part.data, requires_grad=False)
            if part.bias is not None:
                linear.bias = nn.Parameter(part.bias, requires_grad=False)
            sizes = part.outputs, part.inputs
            return ModuleMatrix(
                part.data.new_empty(0), None, *sizes, parent, name, low_rank=part.low_rank
            )

        result: Layer = converted("", layer)
        return result

    def _without_padding(self, decoder: Decoder) -> Decoder:
        """Zeroes padding and the warm-up's rows, whose arbitrary values must not set a scale."""

        def run_layer(
            layer: Layer, ops: Ops, x: Tensor, rest: Tensor, context: LayerContext, is_last: bool
        ) -> Tensor:
            spare_page = len(context.cache[0][0]) // PAGE_SIZE - 1
            self._is_padding = context.batch.slots[:, None] >= spare_page * PAGE_SIZE
            return decoder.run_layer(layer, ops, x, rest, context, is_last)

        for parent in self._layers:
            for module in parent.children():
                module.register_forward_pre_hook(lambda _, x: x[0].masked_fill(self._is_padding, 0))
        return replace(decoder, run_layer=run_layer)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        # The library raises many types for a bad file or a missing measurement.
        try:
            yield
        except Exception as cause:
            raise StartupError(f"QUANT_CONFIG={self._path}: {cause}") from cause
