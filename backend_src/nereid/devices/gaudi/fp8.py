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
from nereid.model.decoder import Decoder, Layer
from nereid.ops.interface import PAGE_SIZE, Batch, Matrix, Ops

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
        # Before any weight is placed. The second name is that of older releases.
        (getattr(self._core, "hpu_inference_set_env", None) or self._core.hpu_set_inference_env)()

    def apply(self, decoder: Decoder) -> Decoder:
        # In place, so that each weight is freed as it is converted.
        decoder.layers[:] = map(self._with_modules, decoder.layers)
        shard = decoder.layers[0].shard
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
        parent, changes = nn.ModuleDict(), dict[str, Any]()
        self._layers.append(parent)
        for name, matrix in vars(layer).items():
            if isinstance(matrix, Matrix):
                # Modules are picked by their class's name, so a subclass would be passed over.
                linear = nn.Linear(matrix.inputs, matrix.outputs, bias=False, device="meta")
                linear.weight = nn.Parameter(matrix.data, requires_grad=False)
                if matrix.bias is not None:
                    linear.bias = nn.Parameter(matrix.bias, requires_grad=False)
                parent[name] = linear
                sizes = matrix.outputs, matrix.inputs
                changes[name] = ModuleMatrix(matrix.data.new_empty(0), None, *sizes, parent, name)
        return replace(layer, **changes)

    def _without_padding(self, decoder: Decoder) -> Decoder:
        """Padding and the warm-up's rows may hold anything, and must not set a scale."""

        def run_layer(
            layer: Layer, ops: Ops, x: Tensor, rest: Tensor, cache: Tensor, batch: Batch, *more: Any
        ) -> Tensor:
            spare_page = cache.shape[1] - 1
            self._is_padding = batch.slots[:, None] >= spare_page * PAGE_SIZE
            return decoder.run_layer(layer, ops, x, rest, cache, batch, *more)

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
